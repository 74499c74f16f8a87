//! runc's command line. Most tests also run on runc, whose behaviour is the right answer.

mod bad_config;
mod cgroups;
mod check;
mod descriptors;
mod hooks;
mod lifecycle;
mod pods;
mod spec;
