//! The sockets that containers bind in their volumes. Each has a twin on the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use runxc_protocol::{Caller, Datagram, Purpose, SocketAnswer, SocketCall, receive};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown, SocketAddrUnix, SocketType};

use super::kernel::Question;
use super::{connect_as, offers, open_node, spawn, unix_socket};
use crate::sys;

/// The host may be held up by datagrams that the server will never read.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

static SERVERS: Mutex<BTreeMap<u64, Server>> = Mutex::new(BTreeMap::new());

pub struct Server {
    host: Arc<File>,
    /// Once it listens.
    node: Option<Arc<OwnedFd>>,
}

pub fn bind(question: &Question, id: &str) -> io::Result<()> {
    let (mode, token) = (question.mode, question.token);
    let call = SocketCall {
        purpose: Purpose::Bind { mode, token },
        ..question.call.clone()
    };
    let server = Server {
        host: offers::connect(id, &call)?.into(),
        node: None,
    };
    sys::lock(&SERVERS).insert(token, server);
    Ok(())
}

pub fn listen(question: &Question) -> io::Result<()> {
    let node = Arc::new(open_node(question)?);
    let host = match sys::lock(&SERVERS).get_mut(&question.token) {
        Some(server) if server.node.is_none() => {
            server.node = Some(node.clone());
            server.host.clone()
        }
        _ => return Ok(()),
    };
    (&*host).write_all(&[0])?;
    receive::<SocketAnswer>(&mut &*host).map_err(io::Error::other)?;
    if !question.call.is_stream {
        let (socket, address) = (unix_socket(SocketType::DGRAM)?, address_of(&node)?);
        spawn(move || {
            // The address holds only while this is open.
            let _node = node;
            while let Ok(Datagram { payload }) = receive(&mut &*host) {
                // The server is about to be closed, or does not take one of that size.
                let _ = net::sendto(&socket, &payload, SendFlags::empty(), &address);
            }
        })?;
    }
    Ok(())
}

pub fn connect(token: u64, caller: Caller) -> io::Result<OwnedFd> {
    let node = sys::lock(&SERVERS)
        .get(&token)
        .and_then(|it| it.node.clone());
    let node = node.ok_or(Errno::CONNREFUSED)?;
    connect_as(caller, &address_of(&node)?)
}

pub fn take(token: u64) -> Option<Server> {
    sys::lock(&SERVERS).remove(&token)
}

impl Server {
    /// Returns once the twin is closed, so that the node refuses as a stale one should.
    pub fn close(self) -> io::Result<()> {
        net::shutdown(&self.host, Shutdown::Write)?;
        sys::wait_for(self.host.as_fd(), PollFlags::RDHUP, Some(CLOSE_LIMIT)).map(drop)
    }
}

fn address_of(node: &OwnedFd) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new(format!(
        "/proc/self/fd/{}",
        node.as_raw_fd()
    ))?)
}
