//! A container's connection to a Unix socket of the host, in one of its volumes.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Message, Task};

/// The longest datagram that crosses.
pub const MAX_DATAGRAM: usize = 256 << 10;

/// Answered with a [`SocketAnswer`]. The connection then carries the bytes of a stream both ways,
/// or [`Datagram`]s to the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketCall {
    /// In the container.
    pub path: Bytes,
    /// That the path must lead to. Mounts in the guest can make it lead elsewhere on the host.
    pub inode: u64,
    pub is_stream: bool,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketAnswer {
    /// 0 if the host has connected.
    pub errno: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Datagram {
    pub payload: Bytes,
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
