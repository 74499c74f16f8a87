//! What follows [`Task::Agent`](crate::Task::Agent): one [`Call`], and the [`Event`]s that answer it.
//!
//! Unlike an `Exec`, a command outlives its connection, so it is still there in a copy of the VM.
//! As in a task, fields have names, and a new one needs `#[serde(default)]`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Exit, Failure, MAX_CHUNK, Message, Task, WindowSize};

/// The guest's resolver, at the other end of its tunnel.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);

/// Each is answered with the events that it names and then `Done`, or with `Failed`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Call {
    /// `Started`, any `Output`, and `Exited`.
    Run(Box<Command>),
    /// The same for a command that runs already, from now on.
    Follow(Selector),
    Input(Selector, Bytes),
    CloseInput(Selector),
    Signal(Selector, i32),
    Resize(Selector, WindowSize),
    /// A `Running` for each.
    Commands,
    /// It has root's rights. What it makes belongs to `user`, or to the container's user.
    File {
        user: Option<String>,
        path: String,
        action: FileAction,
    },
    /// Gives the guest a default route, whose packets guest-init takes.
    MakeTunnel,
    /// After `Done`, the connection carries [`Outbound`] and [`Inbound`].
    OpenTunnel,
    /// Accepts an [`Outbound::Connect`]. After `Done`, the connection carries the TCP stream.
    Accept {
        flow: u16,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub args: Vec<String>,
    /// Takes the place of the first argument, if no file has that path.
    pub fallback: Option<String>,
    /// Beyond the container's.
    pub env: BTreeMap<String, String>,
    /// By default the container's, or the user's home if that is `/`.
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub terminal: Option<WindowSize>,
    pub has_input: bool,
    pub tag: Option<String>,
    /// It is killed after this much of the guest's time.
    pub time_limit: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Selector {
    /// As the container sees it.
    Pid(u32),
    Tag(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FileAction {
    /// An `Entry`.
    Stat,
    /// An `Entry` for each file, to this depth.
    List {
        depth: u32,
    },
    /// Makes its parents too. An `Entry`.
    MakeDirectory,
    /// An `Entry`.
    Move {
        to: String,
    },
    /// With all that is in it. It is no error if there is nothing.
    Remove,
    /// An `Entry`, and `Output`.
    Read,
    /// The host sends [`Chunk`]s, up to an empty one. An `Entry`.
    Write {
        metadata: BTreeMap<String, String>,
    },
    /// `Watching`, and each `Change` for as long as the connection lasts.
    Watch(Watch),
    /// `Watching`. The guest keeps the changes for `TakeChanges`.
    StartWatcher(Watch),
    /// Each `Change` since the last time.
    TakeChanges {
        watcher: u64,
    },
    StopWatcher {
        watcher: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub is_recursive: bool,
    pub has_entries: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk(pub Bytes);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    Done,
    Failed(Cause, Failure),
    Started {
        pid: u32,
    },
    /// A terminal, and a file, is stream 0.
    Output {
        stream: u32,
        data: Bytes,
    },
    Exited(Exit),
    Running {
        pid: u32,
        command: Box<Command>,
    },
    Entry(Box<Entry>),
    Watching {
        watcher: u64,
    },
    Change(Change),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    NotFound,
    Exists,
    Invalid,
    Denied,
    NoSpace,
    TooMany,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// As in stat(2), of a symbolic link's target if that exists.
    pub mode: u32,
    pub size: u64,
    pub owner: String,
    pub group: String,
    /// Since the Unix epoch.
    pub modified: Duration,
    pub link_target: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// From the watched directory.
    pub name: String,
    pub kind: ChangeKind,
    pub entry: Option<Box<Entry>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ChangeKind {
    Create,
    Write,
    Remove,
    /// Of the old name. The new one is created.
    Rename,
    Attributes,
}

/// What the guest wants of the network. It has no other way out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outbound {
    /// Answered with [`Call::Accept`], or [`Inbound::Refused`].
    Connect {
        flow: u16,
        to: SocketAddrV4,
    },
    Datagram(Datagram),
    Resolve {
        query: u16,
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inbound {
    Refused {
        flow: u16,
        /// The destination has answered that nothing listens there.
        is_port_closed: bool,
    },
    Datagram(Datagram),
    /// No address if the name is unknown, or is not allowed.
    Resolved {
        query: u16,
        addresses: Vec<Ipv4Addr>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Datagram {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    pub payload: Bytes,
}

macro_rules! limits {
    ($($message:ty: $limit:expr),+) => {$(
        impl Message for $message {
            const MAX_LEN: usize = $limit + 1024;
            const VERSION: u16 = Task::VERSION;
        }
    )+};
}

limits!(Call: 1 << 20, Event: 1 << 20, Chunk: MAX_CHUNK, Outbound: MAX_CHUNK, Inbound: MAX_CHUNK);
