//! The requests that later releases can extend. Their frames have version 2 and hold CBOR, in which
//! fields have names: an unknown field is skipped, and a new one needs `#[serde(default)]`. A new
//! task needs a bit in [`Features`].
//!
//! The guest reports a task's progress, and the host decides how long to wait.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Caller, Failure, Listener, Message};

bitflags::bitflags! {
    /// What a guest-init can do beyond the first release's.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Features: u64 {
        /// [`Task::WriteBack`]
        const WRITE_BACK = 1 << 0;
        /// [`Task::NoteMappedFiles`] and [`Task::RefreshFiles`]
        const CHECK_FILES = 1 << 1;
        /// [`Task::Renew`]
        const RENEW = 1 << 2;
        /// [`Task::OfferSocket`]
        const HOST_SOCKETS = 1 << 3;
        /// [`Task::Agent`], and a container without a command
        const AGENT = 1 << 4;
        /// [`Task::Reclaim`]
        const RECLAIM = 1 << 5;
        /// [`Task::CallSocket`] and [`Task::Inherit`]
        const LISTENERS = 1 << 6;
        /// [`Task::FitLimit`]
        const FIT_LIMIT = 1 << 7;
    }
}

/// It takes the place of a [`Request`](crate::Request), and is answered with [`Progress`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Task {
    /// Has the host's [`Features`], and is answered with the guest's. See [`hello`](crate::hello).
    Hello { features: u64 },
    /// Writes to the host what processes have stored through shared mappings.
    WriteBack {},
    /// Notes the contents of the files that a suspended container runs or has mapped.
    NoteMappedFiles { id: String },
    /// For a restored container, before `Attach`. Fails if one of those files has changed, and
    /// otherwise drops what the guest has cached of any other.
    RefreshFiles { id: String },
    /// For a boot template's clone. Gives the kernel's random generator a new key at once, and adds
    /// the lag to the wall clock. A time of day would be late by the time that it arrived.
    Renew { seed: [u8; 32], clock_lag_us: i64 },
    /// After `Done`, the guest keeps this connection until the container calls a socket of the
    /// host. It then sends a [`SocketCall`](crate::SocketCall), and the host offers another.
    OfferSocket { id: String },
    /// A [`Call`](crate::agent::Call) follows at once, and no `Progress` comes back.
    Agent { id: String },
    /// Frees what the guest has only cached, because the host is short of memory.
    Reclaim {},
    /// After `Done`, the connection carries the bytes of a stream both ways.
    CallSocket { listener: Listener, caller: Caller },
    /// Before `Create`. The container's descriptor of this number is to be a listening socket, in
    /// place of /dev/null. Without an address it is a Unix socket.
    Inherit {
        id: String,
        number: u32,
        address: Option<SocketAddr>,
        is_blocking: bool,
    },
    /// With all of its RAM in use, the VM would exceed the host's limit by this many bytes, or
    /// have that much to spare if negative. The guest keeps its caches small enough.
    FitLimit { excess: i64 },
}

impl Task {
    /// What a guest-init must have to know this task.
    pub fn feature(&self) -> Features {
        match self {
            Self::Hello { .. } => Features::empty(),
            Self::WriteBack {} => Features::WRITE_BACK,
            Self::NoteMappedFiles { .. } | Self::RefreshFiles { .. } => Features::CHECK_FILES,
            Self::Renew { .. } => Features::RENEW,
            Self::OfferSocket { .. } => Features::HOST_SOCKETS,
            Self::Agent { .. } => Features::AGENT,
            Self::Reclaim {} => Features::RECLAIM,
            Self::CallSocket { .. } | Self::Inherit { .. } => Features::LISTENERS,
            Self::FitLimit { .. } => Features::FIT_LIMIT,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Progress {
    Hello {
        features: u64,
    },
    /// The task is one of a later release.
    Unsupported,
    /// In a unit of the task's own. Another message follows.
    Left(u64),
    Done,
    Failed(Failure),
}

impl Message for Task {
    const MAX_LEN: usize = 4096;
    const VERSION: u16 = 2;
}

impl Message for Progress {
    const MAX_LEN: usize = 64 << 10;
    const VERSION: u16 = Task::VERSION;
}
