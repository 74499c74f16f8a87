//! The protocol between runxc on the host and guest-init in the VM.
//!
//! The host opens every connection, to vsock port [`PORT`], and sends one
//! [`Request`]. The guest sends one [`Reply`]. Any number of connections may be
//! open at once, so no host process has to act for the others. Some requests
//! keep their connection after a reply of [`Reply::Done`]:
//!
//! | Request | The connection then carries |
//! |---|---|
//! | [`Request::Create`], [`Request::Exec`], [`Request::Attach`] | [`ToProcess`] and [`FromProcess`]; see [`Session`] |
//! | [`Request::RelayResolver`] | [`DnsMessage`] both ways |
//! | [`Request::Dial`] | The bytes of a TCP connection |
//! | [`Request::Suspend`] | Nothing; its end is the message |
//!
//! A connection can also begin with a [`Task`]. [`hello`] tells which ones a guest knows.
//!
//! The guest is hostile. [`call`], [`receive`] and [`Session`] bound what they
//! accept from it; how long to wait is the caller's choice (socket timeouts).

#![forbid(unsafe_code)]

mod accounts;
pub mod agent;
mod container;
mod deprecated;
mod exchange;
mod failure;
mod frame;
mod network;
mod request;
mod session;
mod socket;
mod stream;
mod task;

pub use accounts::*;
pub use container::*;
pub use deprecated::*;
pub use exchange::*;
pub use failure::*;
pub use frame::*;
pub use network::*;
pub use request::*;
pub use session::*;
pub use socket::*;
pub use stream::*;
pub use task::*;

/// Sent in every frame but those of a [`Task`]. A snapshot holds a guest-init,
/// which later releases must talk to, and the encoding is positional: so change
/// no message. A new request is a [`Task`].
pub const VERSION: u16 = 1;

/// The vsock port on which guest-init listens.
pub const PORT: u32 = 1024;

/// guest-init connects to this port of the host once it listens on [`PORT`],
/// and closes the connection at once. It goes on if nothing listens there.
pub const READY_PORT: u32 = 1025;

/// The tag of the one virtio-fs share, which holds a subtree per container.
pub const SHARE_TAG: &str = "runxc";

/// An argument, environment entry or path, which need not be UTF-8.
pub type Bytes = serde_bytes::ByteBuf;
