//! runc's command line. Most tests also run on runc, whose behaviour is the right answer.

mod bad_config;
mod cgroups;
mod check;
mod cri_o;
mod descriptors;
mod hooks;
mod lifecycle;
mod parents_limit;
mod pods;
mod service;
mod spec;
