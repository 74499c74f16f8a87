//! Stands in for the host's Unix sockets in a container's volumes.

mod kernel;
mod offers;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use runxc_protocol::{Datagram, MAX_DATAGRAM, SocketCall, send};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use self::kernel::{Kernel, Question};
pub use self::offers::forget;
use crate::{dial, sys};

/// A caller that a signal has interrupted never comes.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);

/// Nothing tells when a sender is done, so those of one container, socket and user share a relay.
type Sender = (String, Vec<u8>, u64, u32, u32);
static RELAYS: Mutex<BTreeMap<Sender, Arc<OwnedFd>>> = Mutex::new(BTreeMap::new());

static KERNEL: OnceLock<Kernel> = OnceLock::new();

/// Gives the ID of a process's container.
type Owner = fn(i32) -> Option<String>;

/// Takes the host's offer of a connection.
pub fn accept(id: String, connection: &File, owner: Owner) -> Result<()> {
    if KERNEL.get().is_none() && KERNEL.set(Kernel::open()?).is_ok() {
        spawn(move || serve(KERNEL.wait(), owner))?;
    }
    // Before the offer can be used, or the two messages could change places.
    send(&mut &*connection, &runxc_protocol::Progress::Done)?;
    offers::keep(id, connection.try_clone()?);
    Ok(())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new()
        .stack_size(128 << 10)
        .spawn(work)
        .map(drop)
}

fn serve(kernel: &'static Kernel, owner: Owner) {
    while let Ok(question) = kernel.next_question().map(Arc::new) {
        let asked = question.clone();
        let work = move || {
            if let Err(error) = stand_in(kernel, &asked, owner) {
                // It fails if the caller has its answer already, or has gone.
                let _ = kernel.answer(
                    &asked,
                    Err(Errno::from_io_error(&error).unwrap_or(Errno::IO)),
                );
            }
        };
        if spawn(work).is_err() {
            let _ = kernel.answer(&question, Err(Errno::AGAIN));
        }
    }
}

fn stand_in(kernel: &Kernel, question: &Question, owner: Owner) -> io::Result<()> {
    let found = owner(question.pid).zip(question.call.as_ref());
    let (id, call) = found.ok_or(Errno::CONNREFUSED)?;
    let answer = |socket: &OwnedFd| kernel.answer(question, Ok(socket.as_fd()));
    match call.is_stream {
        true => relay_stream(&offers::connect(&id, call)?, question.pid, answer),
        false => relay_datagrams(id, call, answer),
    }
}

fn socket(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        kind,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

fn relay_stream(
    host: &File,
    pid: i32,
    answer: impl Fn(&OwnedFd) -> io::Result<()>,
) -> io::Result<()> {
    let listener = socket(SocketType::STREAM)?;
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
    dial::join(host, &client, || true)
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
        Arc::new(socket(SocketType::DGRAM)?),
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
