//! Checks config.json against the host's settings, and turns it into a [`Plan`]: what the host and
//! the guest each have to do. Nothing here changes the host.

#![cfg_attr(not(test), forbid(unsafe_code))]

mod annotations;
mod capabilities;
mod config;
mod cri_o;
mod devices;
mod features;
pub mod hooks;
pub mod json;
mod mounts;
mod namespaces;
mod plan;
mod process;
mod resources;
mod rights;
#[expect(clippy::enum_variant_names)]
mod seccomp;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod values;
mod vm_resources;

pub use annotations::{Annotations, Boot};
pub use config::Spec;
pub use devices::Disk;
pub use features::features;
pub use json::items;
pub use mounts::{HostMount, IdMap, is_host_interface};
pub use namespaces::{Namespaces, UserNamespace};
pub use plan::{Plan, Rootfs};
pub use process::{ProcessSpec, User};
pub use resources::{Limits, PodLimits, VmSize};
pub use rights::Rights;
pub use settings::Settings;
pub use state::{OCI_VERSION, State};
pub use values::{check_kernel_name, parse_size};
pub use vm_resources::VmResources;
