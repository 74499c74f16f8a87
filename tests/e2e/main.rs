//! The end-to-end tests. Run them with `cargo xtask test`; docs/development.md says how to add one.

mod boundary;
mod cli;
mod container;
mod engines;
mod faults;
mod first_run;
mod functions;
mod install;
mod kernels;
mod kubernetes;
mod libos;
mod migration;
mod privileged;
mod sandboxes;
mod snapshots;
mod templates;
mod upgrade;
mod workloads;
