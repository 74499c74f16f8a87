//! Requests that another connection makes of a container's session.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, anyhow};
use runxc_protocol::Identity;
use rustix::event::{EventfdFlags, eventfd};

/// The session answers on the connection that comes with it.
pub enum SessionRequest {
    Suspend { connection: File, freeze: bool },
    Attach(File, Identity),
}

pub struct Messenger(Sender<SessionRequest>, Arc<OwnedFd>);

/// Readable when an request may have come.
pub struct SessionRequests(Receiver<SessionRequest>, Arc<OwnedFd>);

pub fn pair() -> io::Result<(Messenger, SessionRequests)> {
    let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let (sender, receiver) = channel();
    Ok((
        Messenger(sender, bell.clone()),
        SessionRequests(receiver, bell),
    ))
}

impl Messenger {
    pub fn send(&self, request: SessionRequest) -> Result<()> {
        let sent = self.0.send(request);
        sent.map_err(|_| anyhow!("container not running"))?;
        Ok(rustix::io::write(&self.1, &1u64.to_ne_bytes()).map(drop)?)
    }
}

impl SessionRequests {
    pub fn take(&self) -> Vec<SessionRequest> {
        let _ = rustix::io::read(&self.1, &mut [0; 8]);
        self.0.try_iter().collect()
    }

    pub fn wait(&self) -> Result<SessionRequest> {
        Ok(self.0.recv()?)
    }
}

impl AsFd for SessionRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}
