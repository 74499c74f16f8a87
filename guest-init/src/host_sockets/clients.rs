//! Stands in for a socket of the host that a container calls.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use runxc_protocol::{Datagram, MAX_DATAGRAM, SocketCall, send};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::kernel::{Kernel, Question};
use super::{offers, unix_socket};
use crate::{dial, sys};

/// A caller that a signal has interrupted never comes.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);

/// Nothing tells when a sender is done, so those of one container, socket and user share a relay.
type Sender = (String, Vec<u8>, u64, u32, u32);
static RELAYS: Mutex<BTreeMap<Sender, Arc<OwnedFd>>> = Mutex::new(BTreeMap::new());

pub fn stand_in(kernel: &Kernel, question: &Question, id: String) -> io::Result<()> {
    let call = &question.call;
    let answer = |socket: &OwnedFd| kernel.answer(question, Ok(Some(socket.as_fd())));
    match call.is_stream {
        true => relay_stream(&offers::connect(&id, call)?, question.pid, answer),
        false => relay_datagrams(id, call, answer),
    }
}

fn relay_stream(
    host: &File,
    pid: i32,
    answer: impl Fn(&OwnedFd) -> io::Result<()>,
) -> io::Result<()> {
    let listener = unix_socket(SocketType::STREAM)?;
    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
    net::listen(&listener, 1)?;
    sockopt::set_socket_timeout(&listener, sockopt::Timeout::Recv, Some(ARRIVAL_LIMIT))?;
    answer(&listener)?;
    // The kernel has given the listener an abstract name, which other processes can see.
    let client = loop {
        let client = net::accept_with(&listener, SocketFlags::CLOEXEC)?;
        if sockopt::socket_peercred(&client)?
            .pid
            .as_raw_nonzero()
            .get()
            == pid
        {
            break File::from(client);
        }
    };
    drop(listener);
    dial::join(host, &client);
    Ok(())
}

fn relay_datagrams(
    id: String,
    call: &SocketCall,
    answer: impl Fn(&OwnedFd) -> io::Result<()>,
) -> io::Result<()> {
    let sender = (id, call.path.to_vec(), call.inode, call.uid, call.gid);
    if let Some(relay) = sys::lock(&RELAYS).get(&sender) {
        return answer(relay);
    }
    let (host, relay) = (
        offers::connect(&sender.0, call)?,
        Arc::new(unix_socket(SocketType::DGRAM)?),
    );
    sys::lock(&RELAYS).insert(sender.clone(), relay.clone());
    // Another caller may have been given the relay, so it runs whatever became of this one.
    let _ = answer(&relay);
    let ended = forward(&relay, &host);
    sys::lock(&RELAYS).remove(&sender);
    ended
}

/// Until the host closes the connection, as it does when its socket has gone.
fn forward(relay: &OwnedFd, mut host: &File) -> io::Result<()> {
    loop {
        let mut fds =
            [relay.as_fd(), host.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        sys::poll(&mut fds, None)?;
        if !fds[1].revents().is_empty() {
            return Ok(());
        }
        let mut payload = Vec::with_capacity(MAX_DATAGRAM);
        net::recv(
            relay,
            rustix::buffer::spare_capacity(&mut payload),
            RecvFlags::empty(),
        )?;
        let payload = payload.into();
        send(&mut host, &Datagram { payload }).map_err(io::Error::other)?;
    }
}
