//! Carries Unix sockets and FIFOs in a container's volumes, and the sockets that it inherits,
//! across to the host.

mod clients;
mod fifos;
mod inherited;
mod kernel;
mod offers;
mod servers;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use runxc_protocol::{Caller, Listener, Progress, send};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Gid, Uid};
use rustix::thread::{capabilities, set_capabilities, set_thread_res_gid, set_thread_res_uid};

pub use self::inherited::{inherit, take_inherited};
use self::kernel::{Kernel, Question, Subject};
use crate::dial;

static KERNEL: OnceLock<Kernel> = OnceLock::new();

/// Gives the ID of a process's container.
type Owner = fn(i32) -> Option<String>;

/// Takes the host's offer of a connection.
pub fn accept(id: String, connection: &File, owner: Owner) -> Result<()> {
    if KERNEL.get().is_none() && KERNEL.set(Kernel::open()?).is_ok() {
        spawn(move || serve(KERNEL.wait(), owner))?;
    }
    // Before the offer can be used, or the two messages could change places.
    send(&mut &*connection, &Progress::Done)?;
    offers::keep(id, connection.try_clone()?);
    Ok(())
}

/// Joins a client of the host to a container's socket. The calling thread is of no further use.
pub fn call(listener: Listener, caller: Caller, host: &File) -> Result<()> {
    let server = match listener {
        Listener::Bound(token) => servers::connect(token, caller)?,
        Listener::Inherited { id, number } => inherited::connect(id, number, caller)?,
    };
    send(&mut &*host, &Progress::Done)?;
    dial::join(host, &server.into());
    Ok(())
}

pub fn forget(id: &str) {
    offers::forget(id);
    inherited::forget(id);
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().stack_size(128 << 10).spawn(work)
}

type Work = Box<dyn FnOnce(&Kernel, &Question) -> io::Result<()> + Send>;

fn serve(kernel: &'static Kernel, owner: Owner) {
    while let Ok(question) = kernel.next_question().map(Arc::new) {
        let (asked, work) = (question.clone(), begin(&question, owner));
        let finish = move || {
            let outcome = work(kernel, &asked).map(|()| None);
            let outcome =
                outcome.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO));
            // It fails if the caller has its answer already, or has gone.
            let _ = kernel.answer(&asked, outcome);
        };
        if spawn(finish).is_err() {
            let _ = kernel.answer(&question, Err(Errno::AGAIN));
        }
    }
}

/// Does what must follow the order of the questions, since a token is used again after its close.
/// Returns the rest, which may wait for the host.
fn begin(question: &Question, owner: Owner) -> Work {
    let container = move |question: &Question| {
        let crosses = matches!(question.kind, libc::SOCK_STREAM | libc::SOCK_DGRAM);
        let id = owner(question.pid).filter(|_| crosses);
        id.ok_or(Errno::CONNREFUSED)
    };
    match question.subject {
        Subject::Connect => {
            Box::new(move |kernel, it| clients::stand_in(kernel, it, container(it)?))
        }
        Subject::Bind => Box::new(move |_, it| servers::bind(it, &container(it)?)),
        Subject::Listen => Box::new(|_, it| servers::listen(it)),
        Subject::CloseSocket => {
            let server = servers::take(question.token);
            Box::new(|_, _| server.map_or(Ok(()), servers::Server::close))
        }
        Subject::OpenFifo | Subject::CloseFifo => {
            let fifo = fifos::note(question);
            Box::new(move |_, it| fifo.map_or(Ok(()), |fifo| fifo.follow(it, owner)))
        }
    }
}

/// A descriptor that only names the node of a question.
fn open_node(question: &Question) -> io::Result<OwnedFd> {
    let root = File::open(format!("/proc/{}/root", question.pid))?;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let path = question.call.path.as_slice();
    Ok(openat2(
        root,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::IN_ROOT,
    )?)
}

fn unix_socket(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        kind,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Servers such as PostgreSQL ask who is calling. The host has checked that user's rights.
fn connect_as(caller: Caller, address: &SocketAddrUnix) -> io::Result<OwnedFd> {
    if let Caller::Unix { uid, gid } = caller {
        let all = capabilities(None)?;
        set_thread_res_gid(None, Gid::from_raw(gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(uid), None)?;
        set_capabilities(None, all)?;
    }
    let socket = unix_socket(SocketType::STREAM)?;
    net::connect(&socket, address)?;
    Ok(socket)
}
