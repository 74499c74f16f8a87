//! Stream sockets to the host.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::sys::check;

const BACKLOG: i32 = 1024;
const ADDRESS_LEN: libc::socklen_t = size_of::<libc::sockaddr_vm>() as _;

pub struct Listener(OwnedFd);

impl Listener {
    pub fn bind(port: u32) -> io::Result<Self> {
        let (socket, address) = (socket()?, address(libc::VMADDR_CID_ANY, port));
        let pointer = (&raw const address).cast();
        // SAFETY: the pointer and length describe `address`.
        check(unsafe { libc::bind(socket.as_raw_fd(), pointer, ADDRESS_LEN) })?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    /// Returns `None` for a connection that did not come from the host.
    pub fn accept(&self) -> io::Result<Option<File>> {
        let socket = rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC)?;
        let (mut peer, mut len) = (address(0, 0), ADDRESS_LEN);
        let pointer = (&raw mut peer).cast();
        // SAFETY: the pointer and length describe `peer`.
        let known = unsafe { libc::getpeername(socket.as_raw_fd(), pointer, &mut len) } == 0;
        Ok((known && peer.svm_cid == libc::VMADDR_CID_HOST).then(|| socket.into()))
    }
}

pub fn connect_to_host(port: u32) -> io::Result<File> {
    let (socket, address) = (socket()?, address(libc::VMADDR_CID_HOST, port));
    let pointer = (&raw const address).cast();
    // SAFETY: the pointer and length describe `address`.
    check(unsafe { libc::connect(socket.as_raw_fd(), pointer, ADDRESS_LEN) })?;
    Ok(socket.into())
}

fn socket() -> rustix::io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::VSOCK, SocketType::STREAM);
    rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)
}

fn address(cid: u32, port: u32) -> libc::sockaddr_vm {
    libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    }
}
