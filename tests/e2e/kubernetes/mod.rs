//! containerd-shim-runxc-v2, under ctr, the CRI and Kubernetes.

mod cluster;
mod critest;
mod ctr;
mod deployment;
mod memory_limit;
mod operations;
mod pods;
mod port_forward;
mod registry;
mod survival;
