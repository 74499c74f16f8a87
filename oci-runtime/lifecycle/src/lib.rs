//! Runs OCI containers in micro-VMs.
//!
//! No daemon is involved. A [`Runtime`] is a folder of records, and each container has a
//! *stand-in*: the host process that the engine sees, which carries its streams, signals and exit
//! status. Each VM has a *monitor*, jailed with the files of its containers, which lives as long
//! as any of their stand-ins. Containers in one network namespace share a VM.
//!
//! Whatever makes or removes a container, or a process in one, forks, and so fails in a process that
//! has several threads.

mod cgroup;
mod clock;
mod clones;
mod config;
mod container;
mod error;
mod features;
mod foreground;
mod hooks;
mod install;
mod kernels;
mod launch;
mod manifest;
mod migration;
mod monitor;
mod network;
mod pod;
mod report;
#[expect(clippy::enum_variant_names)]
mod seccomp;
mod settings;
mod stand_in;
mod store;
mod sys;
mod trace;
mod verbs;

pub use cgroup::CgroupManager;
pub use clones::{Instance, Nursery};
pub use config::{ProcessSpec, User};
pub use container::{Container, OCI_VERSION, Runtime, State, Status};
pub use error::{Error, Result};
pub use features::features;
pub use foreground::Foreground;
pub use install::check_host;
pub use kernels::{Kernel, Kernels};
pub use migration::{Pass, Report, Strategy};
pub use network::Bridge;
pub use network::localhost::Catcher;
pub use report::log_from_stand_ins;
pub use runxc_protocol::{Bytes, ProcessInfo, Stats};
pub use runxc_vmm::Processor;
pub use settings::{Settings, parse_size};
pub use stand_in::OOM_NOTICE;
pub use verbs::{Launch, Options, read_resources};
