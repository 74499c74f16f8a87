//! The end-to-end tests. Run them with `cargo xtask test`; docs/development.md says how to add one.

mod boundary;
mod cli;
mod container;
mod engines;
mod first_run;
mod install;
mod kernels;
mod libos;
mod workloads;
