//! A proxy takes each step only when asked, and exits if the command has gone before `Detach`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Mounts the root and the volumes. Carries the mount namespace of the VM's jail.
    MountRootfs,
    /// Gives the VM those mounts and the network, and has the guest create the container, unless
    /// it is being restored. May carry the OOM counters of the monitor's cgroup.
    JoinSandbox,
    /// Has the guest start the process of an `exec`.
    StartProcess,
    /// The proxy now outlives the command. It answers only for a restored container, once that
    /// runs. May carry memory.max of the container's cgroup.
    Detach,
}

/// Warnings and steps may come before the answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(String),
    Warning(String),
    /// For `--debug`.
    Step(String),
}
