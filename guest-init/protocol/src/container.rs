//! What the guest needs to know of a container and its processes.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Stdio};

/// A container. All those of a VM share its network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    /// Unique in the VM, and a valid file name.
    pub id: String,
    /// The root directory, relative to the top of the share.
    pub root: String,
    pub read_only_root: bool,
    /// OCI's `rootfsPropagation`.
    pub root_propagation: Option<String>,
    /// All of the spec's mounts, in its order, and then any [private root](Self::private_root).
    pub mounts: Vec<Mount>,
    /// Nodes beyond the standard ones. They name the guest kernel's devices.
    pub devices: Vec<Device>,
    pub masked_paths: Vec<String>,
    pub read_only_paths: Vec<String>,
    pub hostname: Option<String>,
    pub domainname: Option<String>,
    pub sysctls: Vec<(String, String)>,
    pub pid_namespace: Namespace,
    pub ipc_namespace: Namespace,
    pub uts_namespace: Namespace,
    pub resources: Resources,
    /// Applies to `Exec` too.
    pub seccomp: Option<Seccomp>,
    /// The argument of personality(2). Applies to `Exec` too.
    pub personality: Option<u32>,
    pub process: Process,
}

impl Container {
    /// The last of its mounts, if that keeps the root's changes in the VM.
    pub fn private_root(&self) -> Option<&Mount> {
        self.mounts.last().filter(|mount| mount.destination == "/")
    }
}

impl Mount {
    /// Keeps the root's changes in the VM's memory: so many bytes, or half of it.
    pub fn private_root(size: Option<u64>) -> Self {
        Self {
            destination: "/".into(),
            source: MountSource::Kernel {
                fs_type: "overlay".into(),
                source: "overlay".into(),
            },
            options: Vec::from_iter(size.map(|size| format!("size={size}"))),
        }
    }
}

/// Where a container's namespace comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Namespace {
    #[default]
    New,
    /// That of the container with this ID.
    Of(String),
}

/// Begins the option of a volume whose files on the host count towards the VM's limit. The device
/// number of their tmpfs follows. An earlier guest ignores it.
pub const BALLOON: &str = "balloon=";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub destination: String,
    pub source: MountSource,
    /// As in the spec: flags, propagation, `tmpcopyup` and file system data.
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MountSource {
    /// A file or directory that the host has mounted at the destination, under
    /// the container's root. The guest lifts it over its own mounts.
    Volume,
    /// A file or directory elsewhere in the share, relative to its top.
    Share(String),
    /// A file system of the guest kernel: proc, sysfs, tmpfs, devpts, mqueue or
    /// cgroup.
    Kernel { fs_type: String, source: String },
    /// A tmpfs common to the containers that give the same key: a pod's
    /// /dev/shm. The first one's size counts.
    SharedTmpfs { key: String, size: Option<u64> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub path: String,
    /// The file type and permissions, as for mknod(2).
    pub mode: u32,
    pub major: u32,
    pub minor: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Device {
    /// No device has this major number. It makes the minor one a disk slot of the VM.
    pub const DISK_SLOT: u32 = u32::MAX;
}

/// Limits of the container's cgroup in the guest. `None` leaves one as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    /// In bytes.
    pub memory: Option<Limit>,
    pub pids: Option<Limit>,
    /// In microseconds per period.
    pub cpu_quota: Option<Limit>,
    /// In microseconds.
    pub cpu_period: Option<u64>,
    /// On cgroup v2's scale, 1 to 10000.
    pub cpu_weight: Option<u64>,
    /// A list of the guest's CPUs, such as `0-1`.
    pub cpus: Option<String>,
    /// Whether an OOM kill takes all of the container's processes.
    pub oom_group: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Limit {
    Unlimited,
    At(u64),
}

/// A compiled seccomp filter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seccomp {
    /// An array of `struct sock_filter`.
    pub program: Bytes,
    /// `SECCOMP_FILTER_FLAG_*`.
    pub flags: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// Without any, a container's first process only reaps the others.
    pub args: Vec<Bytes>,
    /// `NAME=value`. Without `HOME`, the guest takes it from /etc/passwd.
    pub env: Vec<Bytes>,
    pub cwd: Bytes,
    pub uid: u32,
    pub gid: u32,
    pub additional_gids: Vec<u32>,
    /// 0o022 if `None`.
    pub umask: Option<u32>,
    pub capabilities: Capabilities,
    pub rlimits: Vec<Rlimit>,
    pub no_new_privileges: bool,
    pub oom_score_adj: Option<i32>,
    pub scheduler: Option<Scheduler>,
    pub stdio: Stdio,
}

/// Bit N stands for capability N.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rlimit {
    /// `RLIMIT_*`.
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

/// The fields of sched_setattr(2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scheduler {
    pub policy: u32,
    pub flags: u64,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}
