//! The first message of a connection, and its answer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Container, Failure, Message, Network, Process, Resources};

/// What the host asks. The reply is [`Reply::Done`] unless stated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Sets a container up and checks its command, which waits for `Start`.
    /// The container lasts as long as this connection: closing it kills the
    /// processes and frees the ID.
    Create(Box<Container>),
    /// Lets the container's command run.
    Start { id: String },
    /// Runs another process in a container. Closing the connection kills it.
    Exec { id: String, process: Box<Process> },
    /// Signals the container's first process, or all of its processes.
    Signal { id: String, signal: i32, all: bool },
    /// Freezes the container, and replies once none of its own code can run.
    Pause { id: String },
    /// Thaws the container.
    Resume { id: String },
    /// Replies with [`Reply::Processes`].
    Processes { id: String },
    /// Replies with [`Reply::Stats`].
    Stats { id: String },
    /// Changes the limits that are `Some`.
    Update { id: String, resources: Resources },
    /// Makes the guest's network match. Send the whole of it after any change.
    SetNetwork(Network),
    /// Corrects the wall clock, to this time since the Unix epoch.
    SetClock(Duration),
    /// Serves DNS on 127.0.0.11 while this connection lasts, by passing each
    /// query to the host.
    RelayResolver,
    /// Kills every container, waits until their files are written back,
    /// replies, and resets the VM.
    Shutdown,
    /// Holds the container's streams still while this connection lasts, so that
    /// the VM can be copied, and with `freeze` its processes too. In the copy,
    /// the container waits for `Attach`.
    Suspend { id: String, freeze: bool },
    /// Takes the place of the connection that created the container.
    Attach { id: String, arrival: Identity },
    /// Joins this connection to a TCP port on the guest's loopback.
    Dial { port: u16 },
    /// Gathers free memory into blocks that the host can take back.
    Compact,
}

/// What a copy of a VM must not share with its original.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// Since the Unix epoch.
    pub now: Duration,
    pub seed: [u8; 32],
    pub hostname: Option<String>,
}

impl Message for Request {
    // Linux takes at most 6 MiB of arguments and environment.
    const MAX_LEN: usize = 8 << 20;
}

/// What the guest answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Processes(Vec<ProcessInfo>),
    Stats(Stats),
    Failed(Failure),
}

impl Message for Reply {
    const MAX_LEN: usize = 1 << 20;
}

/// One process of a container. Its IDs mean nothing on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    /// As the container sees it.
    pub pid: u32,
    /// 0 if the parent is outside the container.
    pub parent: u32,
    pub uid: u32,
    pub cpu_time: Duration,
    /// The start of the command line, with spaces between the arguments.
    pub command: Bytes,
}

/// Counters of the container's cgroup in the guest. Memory is in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub cpu_user: Duration,
    pub cpu_system: Duration,
    pub cpu_periods: u64,
    pub cpu_throttled_periods: u64,
    pub cpu_throttled: Duration,
    pub memory_current: u64,
    pub memory_peak: u64,
    pub memory_cache: u64,
    pub memory_anonymous: u64,
    pub memory_inactive_cache: u64,
    pub page_faults: u64,
    pub major_page_faults: u64,
    pub memory_limit: Option<u64>,
    pub oom_kills: u64,
    pub pids_current: u64,
    pub pids_limit: Option<u64>,
}
