//! The two ends of the dialogue in which a command sets a proxy up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use runxc_error::{Context, Error, Result};
use runxc_ipc::channel::{self, Channel};
use runxc_ipc::messages::setup::{Reply, Request};
use runxc_ipc::parcel::fd;
use runxc_sys::{fork, trace};
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_CHARS: usize = 10_000;

/// The command's end.
pub struct SetupChannel(Channel);

/// The proxy's end.
#[derive(Serialize, Deserialize)]
pub struct SetupPeer(#[serde(with = "fd")] Channel);

impl SetupChannel {
    pub(crate) fn pair() -> Result<(Self, SetupPeer)> {
        let (ours, theirs) = Channel::pair().context("cannot make a socket")?;
        Ok((Self(ours), SetupPeer(theirs)))
    }

    pub fn call(&self, request: Request, fd: Option<BorrowedFd>) -> Result<()> {
        self.send(request, fd)?;
        self.receive()
    }

    pub fn send(&self, request: Request, fd: Option<BorrowedFd>) -> Result<()> {
        match self.0.send_with(&request, fd) {
            // It has gone, and may have said why.
            Err(error) if channel::is_closed(&error) => self.receive().and(Err(gone())),
            sent => sent.context("cannot reach a process of the container"),
        }
    }

    pub fn receive(&self) -> Result<()> {
        loop {
            match self.0.receive() {
                Ok(Reply::Done) => return Ok(()),
                Ok(Reply::Warning(message)) => log::warn!("{message}"),
                Ok(Reply::Step(name)) => trace::step(name),
                Ok(Reply::Failed(message)) => return Err(Error::Failed(message)),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(_) => return Err(gone()),
            }
        }
    }
}

impl From<OwnedFd> for SetupChannel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for SetupChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn gone() -> Error {
    Error::Failed("a process of the container was killed while it was being set up".into())
}

impl SetupPeer {
    /// Returns the descriptor that the request carries.
    pub fn wait_for(&self, due: Request) -> Result<Option<OwnedFd>> {
        match self.0.receive_with::<Request>().context("runxc has gone")? {
            (request, fd) if request == due => Ok(fd),
            (request, _) => Err(Error::Failed(format!("{request:?} came before {due:?}"))),
        }
    }

    pub fn done(&self) -> Result<()> {
        self.0.send(&Reply::Done).context("runxc has gone")
    }

    pub fn warn(&self, message: String) {
        self.tell(&Reply::Warning(message));
    }

    pub fn step(&self, name: &str) {
        self.tell(&Reply::Step(name.into()));
    }

    /// Reports a failure, and returns the status to exit with.
    pub fn fail(&self, error: &Error) -> u8 {
        self.tell(&Reply::Failed(shortened(error)));
        fork::FAILED
    }

    pub fn tell(&self, reply: &Reply) {
        // If the command has gone, a proxy that still needs it finds out when it next waits.
        let _ = self.0.send(reply);
    }
}

impl AsFd for SetupPeer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Short enough for a packet.
pub fn shortened(error: &Error) -> String {
    error.to_string().chars().take(MAX_MESSAGE_CHARS).collect()
}
