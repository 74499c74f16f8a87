//! Sockets and FIFOs that have one end in a container, and the other on the host.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Message, Task};

/// The longest datagram that crosses.
pub const MAX_DATAGRAM: usize = 256 << 10;

/// What the guest wants of a node in a volume. Answered with a [`SocketAnswer`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketCall {
    /// In the container.
    pub path: Bytes,
    /// That the path must lead to. Mounts in the guest can make it lead elsewhere on the host.
    pub inode: u64,
    pub is_stream: bool,
    pub uid: u32,
    pub gid: u32,
    #[serde(default)]
    pub purpose: Purpose,
}

/// Each says what the connection carries after the answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Purpose {
    /// The bytes of a stream both ways, or [`Datagram`]s to the host.
    #[default]
    Connect,
    /// Makes the node, in the directory that has the inode number. The guest sends one byte when
    /// it listens, and gets another answer. Then [`Datagram`]s come from the host, or each caller
    /// as a [`Task::CallSocket`]. The host closes its socket before it closes the connection.
    Bind { mode: u32, token: u64 },
    /// [`FifoEvent`]s from the host.
    ReadFifo,
    /// Bytes to the host. The answer `ENXIO` means that another follows, once there is a reader.
    WriteFifo,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketAnswer {
    /// 0 if the host has done it.
    pub errno: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Datagram {
    pub payload: Bytes,
}

/// What the writers on the host do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FifoEvent {
    FirstOpened,
    Wrote(Bytes),
    LastClosed,
}

/// A listening socket of a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Listener {
    /// By the token of its [`Purpose::Bind`].
    Bound(u64),
    /// The descriptor that [`Task::Inherit`] made.
    Inherited { id: String, number: u32 },
}

/// A client on the host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Caller {
    Unix { uid: u32, gid: u32 },
    Tcp { from: SocketAddr, to: SocketAddr },
}

impl Message for SocketCall {
    const MAX_LEN: usize = 8192;
    const VERSION: u16 = Task::VERSION;
}

impl Message for SocketAnswer {
    const MAX_LEN: usize = 256;
    const VERSION: u16 = Task::VERSION;
}

impl Message for Datagram {
    const MAX_LEN: usize = MAX_DATAGRAM + 256;
    const VERSION: u16 = Task::VERSION;
}

impl Message for FifoEvent {
    const MAX_LEN: usize = Datagram::MAX_LEN;
    const VERSION: u16 = Task::VERSION;
}
