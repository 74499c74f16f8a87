use runxc_sys::process::Process;
use serde::{Deserialize, Serialize};

/// Each but `Kill` is answered.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes first, once a container's launcher is in its cgroup.
    EnterNamespaces,
    /// Carries the connection that is to hold the VM. The reply carries the monitor's stderr.
    StartMonitor,
    /// Carries a parcel with the proxy.
    StartProxy,
    /// Ends a template's VM. Carries its snapshot, from which every later VM starts.
    KeepSnapshot,
    /// Ends a template's clones. Every later one starts with these runs of pages copied.
    KeepWorkingSet(Vec<(u32, u16)>),
    /// The same for pages that are only to be mapped.
    KeepReadSet(Vec<(u32, u16)>),
    /// Kills a template's VM.
    Kill { serial: u64 },
    /// Kills all of a template's VMs, and removes their cgroups.
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Unlike process IDs, a launcher's serial numbers are never used again.
    Started {
        process: Process,
        serial: u64,
    },
    Failed(String),
}

impl crate::caller::Answer for Reply {}
