//! Runs OCI containers in micro-VMs. This is the library that programs use; the other crates in
//! `oci-runtime/` are its parts.
//!
//! No daemon is involved. A [`Runtime`] is a directory of records, and each container has a *proxy*:
//! the host process that the engine sees, which carries its streams, signals and exit status. Each
//! VM is a [`Sandbox`], which containers in one network namespace share. Its *monitor* is jailed
//! with their files, and lives as long as any of their proxies.
//!
//! Any thread may call anything here. Helper processes start by executing the calling program again.

mod builder;
mod commands;
mod container;
mod deprecated;
mod foreground;
mod kubernetes;
mod notify;
mod store;

pub use builder::{ContainerBuilder, Options};
pub use commands::{Engine, read_resources};
pub use container::{Container, Runtime};
pub use deprecated::*;
pub use foreground::Foreground;
pub use notify::Notifier;
pub use runxc_error::{Error, Result, Status};
pub use runxc_monitor::{Kernel, Kernels, check_host};
pub use runxc_network::Bridge;
pub use runxc_network::localhost::PortForwarder;
pub use runxc_protocol::{Bytes, ProcessInfo, Stats};
pub use runxc_sandbox::{
    BootTemplates, Budget, CLONE_NAME, CgroupManager, Launch, OOM_NOTICE, Pass, ProxyIo, Report,
    Sandbox, SavedLayer, SendOptions, Standby, Strategy, Template, TemplateInfo, TemplateOptions,
    TemplateVm, fork_helper,
};
pub use runxc_spec::{OCI_VERSION, ProcessSpec, Settings, State, User, features, parse_size};
pub use runxc_sys::report::LogFormat;
pub use runxc_vmm::Processor;
