//! Gives a VM the network of the engine's namespace.
//!
//! Each Ethernet interface there gets a tap, and tc passes frames between the two. The guest takes
//! on the interface's name, addresses and routes. The namespace keeps its own, so the engine still
//! finds what it made, and the mirror follows every later change.

mod bridge;
mod clean_up;
mod error;
mod filters;
mod firewall;
pub mod identity;
mod local;
mod local6;
pub mod localhost;
mod mirror;
mod namespace;
mod port;
mod resolver;
mod snapshot;
mod tap;
mod tc;
mod watcher;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

pub use self::bridge::{Bridge, Lease};
pub use self::clean_up::clean_up;
use self::error::Doing;
pub use self::error::Error;
pub use self::firewall::refuse_firewall;
pub use self::mirror::Mirror;
use self::namespace::inside;
pub use self::watcher::Watcher;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// Lets the guest send from any MAC or IP address.
    pub allow_spoofing: bool,
    /// The guest cannot be told anything yet, and will have another namespace's network.
    pub is_arriving: bool,
}

/// What the mirror needs of the VM.
pub trait Vm: Send + Sync {
    /// Adds a network device, and returns its slot.
    fn plug(&self, tap: OwnedFd, mac: [u8; 6]) -> io::Result<u8>;
    /// How many of a tap's queues a device takes.
    fn queue_pairs(&self) -> io::Result<u8>;
    /// Gives a device the next of those.
    fn plug_queue(&self, slot: u8, queue: OwnedFd) -> io::Result<()>;
    fn unplug(&self, slot: u8) -> io::Result<()>;
    /// A new connection to guest-init, with timeouts.
    fn connect(&self) -> io::Result<UnixStream>;
}
