//! Gives a VM the network of the engine's namespace.
//!
//! Each Ethernet interface there gets a tap, and tc passes frames between the two. The guest takes
//! on the interface's name, addresses and routes. The namespace keeps its own, so the engine still
//! finds what it made, and the mirror follows every later change.

mod bridge;
mod filters;
pub mod identity;
mod local;
pub mod localhost;
mod mirror;
mod port;
mod resolver;
mod snapshot;
mod tap;
mod tc;
mod watcher;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use runxc_netlink::{Socket, link};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub use self::bridge::{Bridge, Lease};
pub use self::mirror::Mirror;
pub use self::watcher::Watcher;

#[derive(Clone, Copy, Debug)]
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
    fn unplug(&self, slot: u8) -> io::Result<()>;
    /// A new connection to guest-init, with timeouts.
    fn connect(&self) -> io::Result<UnixStream>;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cause is part of the message, not a source: engines read "no such file or directory"
    /// and "permission denied" in lower case as being about the container's command.
    #[error("cannot {action}: {cause}")]
    Host { action: String, cause: io::Error },
    #[error("{0}")]
    Interface(String),
    #[error("interface {0} does not carry Ethernet frames, so it cannot be passed to a VM")]
    NotEthernet(String),
    #[error(
        "another VM is using this network namespace; containers that share one must have the same --root"
    )]
    InUse,
    #[error("cannot set up the guest's network")]
    Guest(#[from] runxc_protocol::Error),
}

trait Doing<T> {
    fn doing(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error::Host {
            action: action.into(),
            cause: cause.into(),
        })
    }
}

/// Removes the filters that a VM left in a namespace, unless a VM is using that now. Call it once
/// the monitor has gone, which takes its taps along. The namespace also loses `departing`.
pub fn clean_up(namespace: &Path, departing: &identity::Addresses) -> Result<(), Error> {
    let file = match File::open(namespace) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        result => result.doing("open the network namespace")?,
    };
    let clean = || {
        let mut socket = Socket::open()?;
        let links = link::list(&mut socket)?;
        if !links.iter().any(tap::is_tap) {
            identity::withdraw(&mut socket, &links, departing)?;
            for link in links.iter().filter(|link| link.mac.is_some()) {
                tc::remove_all(&mut socket, link.index)?;
            }
        }
        Ok::<_, io::Error>(())
    };
    match inside(&file, clean) {
        // The engine has unmounted the namespace, and left the file.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(()),
        result => result.doing("clean up the network namespace"),
    }
}

/// Runs `work` on a thread that is in a network namespace.
fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let enter = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    };
    let ended = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, enter);
        thread.map(|thread| thread.join())
    });
    ended?.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
