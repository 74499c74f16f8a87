//! The listening sockets that a container inherits, as in socket activation.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;

use runxc_error::{Context, Error, Result};
use runxc_ipc::parcel::fd;
use runxc_monitor::Patience;
use runxc_protocol::{Listener, Task};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{self, AddressFamily, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::Guest;

#[derive(Serialize, Deserialize)]
pub struct Inherited {
    number: u32,
    #[serde(with = "fd")]
    socket: OwnedFd,
}

impl Inherited {
    /// `None` unless the descriptor listens for TCP or Unix streams.
    pub fn of(number: u32, fd: BorrowedFd) -> Result<Option<Self>> {
        let families = [
            AddressFamily::UNIX,
            AddressFamily::INET,
            AddressFamily::INET6,
        ];
        let listens = sockopt::socket_acceptconn(fd) == Ok(true)
            && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
            && sockopt::socket_domain(fd).is_ok_and(|family| families.contains(&family));
        let socket = listens.then(|| fd.try_clone_to_owned()).transpose();
        Ok(socket
            .context("cannot copy a descriptor")?
            .map(|socket| Self { number, socket }))
    }

    /// For a container that has yet to be created.
    pub fn announce(&self, guest: &Guest) -> Result<()> {
        let what = format!("descriptor {}", self.number);
        let task = Task::Inherit {
            id: guest.id.clone(),
            number: self.number,
            address: SocketAddr::try_from(net::getsockname(&self.socket).context(&what)?).ok(),
            is_blocking: !fcntl_getfl(&self.socket)
                .context(&what)?
                .contains(OFlags::NONBLOCK),
        };
        match guest.monitor.perform(&task, Patience::AMPLE)? {
            true => Ok(()),
            false => Err(Error::refused(what, "the pod's VM is from an older runxc")),
        }
    }

    pub fn serve(self, guest: &Guest) -> Result<()> {
        let (guest, Self { number, socket }) = (guest.clone(), self);
        let work = move || {
            while poll(&mut [PollFd::new(&socket, PollFlags::IN)], None).is_ok() {
                let id = guest.id.clone();
                guest.accept(&socket, Listener::Inherited { id, number });
            }
        };
        let started = thread::Builder::new().name("listener".into()).spawn(work);
        started.map(drop).context("cannot start a thread")
    }
}

impl AsFd for Inherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
