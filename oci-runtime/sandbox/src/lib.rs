//! A [`Sandbox`] is one VM with its jail, cgroup, network and containers.
//!
//! Every VM starts in the same way, whether from a boot, a snapshot or a migration stream, and
//! whether for a container or a [`Template`]: [`Sandbox::start`] has a [`Launcher`] fork its monitor.
//! The launcher is a new process of this program, so any thread may call anything here.

mod boot_template;
mod cgroup;
mod clone_guard;
mod disks;
mod helper;
pub mod hooks;
mod launcher;
mod manifest;
mod migration;
mod namespaces;
mod pod;
mod proxy;
mod resize;
mod rootfs;
mod sandbox;
mod save;
mod setup;
mod template;
mod volumes;

pub use boot_template::{BootTemplate, BootTemplates, TemplateInfo, TemplateVm};
pub use cgroup::{Budget, Cgroup, CgroupManager, HostLimits, pod_limits};
pub use helper::{CLONE_NAME, Placement, fork_helper};
pub use launcher::{Launcher, spawn_exec_proxy};
pub use manifest::Manifest;
pub use migration::{Incoming, Offer, Pass, Report, SendOptions, Storage, Strategy};
pub use namespaces::{Joined, ProcessNamespaces};
pub use proxy::{
    ContainerSetup, ExecProxy, Launch, OOM_NOTICE, Origin, Proxy, ProxyIo, Streams, sync_network,
};
pub use sandbox::{Member, Sandbox, SandboxRecord, kill_and_wait};
pub use save::Suspended;
pub use setup::SetupChannel;
pub use template::{SavedLayer, Standby, Template, TemplateOptions};
pub use volumes::{CommonVolume, Mapped};
