//! Sockets to the kernel. Each stays with the network namespace in which it was opened.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send,
};

use crate::Request;
use crate::message::{HEADER_LEN, u32_at};

/// The kernel sends no more than 32 KiB at a time.
const BUFFER_LEN: usize = 64 << 10;
const DUMP_ATTEMPTS: usize = 16;

/// Makes requests.
pub struct Socket {
    fd: OwnedFd,
    sequence: u32,
    buffer: Vec<u8>,
}

/// `None` is rtnetlink.
fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    Ok(rustix::net::socket_with(
        family,
        SocketType::RAW,
        flags,
        protocol,
    )?)
}

impl Socket {
    pub fn open() -> io::Result<Self> {
        Self::of(None)
    }

    pub fn open_netfilter() -> io::Result<Self> {
        Self::of(Some(NETFILTER))
    }

    fn of(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self {
            fd: open(protocol)?,
            sequence: 0,
            buffer: Vec::with_capacity(BUFFER_LEN),
        })
    }

    pub fn change(&mut self, request: Request) -> io::Result<()> {
        self.exchange(request, libc::NLM_F_ACK).map(drop)
    }

    /// As [`change`](Self::change), but it is no error that the thing exists.
    pub fn ensure(&mut self, request: Request) -> io::Result<()> {
        match self.change(request) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// As [`change`](Self::change), but it is no error that the thing, or its interface, has gone.
    pub fn remove(&mut self, request: Request) -> io::Result<()> {
        const GONE: [i32; 4] = [libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENOENT, libc::ESRCH];
        match self.change(request) {
            Err(error)
                if error
                    .raw_os_error()
                    .is_some_and(|code| GONE.contains(&code)) =>
            {
                Ok(())
            }
            result => result,
        }
    }

    /// Returns the body of the one answer.
    pub fn ask(&mut self, request: Request) -> io::Result<Option<Vec<u8>>> {
        let bodies = self.exchange(request, libc::NLM_F_ACK)?;
        Ok(bodies.and_then(|mut bodies| bodies.pop()))
    }

    /// Returns the body of each answer.
    pub fn dump(&mut self, request: Request) -> io::Result<Vec<Vec<u8>>> {
        for _ in 0..DUMP_ATTEMPTS {
            if let Some(bodies) = self.exchange(request.clone(), libc::NLM_F_DUMP)? {
                return Ok(bodies);
            }
        }
        Err(io::Error::other("the network keeps changing"))
    }

    /// Returns `None` if a change made the answers inconsistent.
    fn exchange(&mut self, request: Request, flags: i32) -> io::Result<Option<Vec<Vec<u8>>>> {
        self.sequence = self.sequence.wrapping_add(1);
        let bytes = request.finish(libc::NLM_F_REQUEST | flags, self.sequence);
        retry_on_intr(|| send(&self.fd, &bytes, SendFlags::empty()))?;
        let (mut bodies, mut consistent) = (Vec::new(), true);
        loop {
            self.buffer.clear();
            retry_on_intr(|| {
                recv(
                    &self.fd,
                    spare_capacity(&mut self.buffer),
                    RecvFlags::empty(),
                )
            })?;
            let mut rest = &self.buffer[..];
            while let Some(len) = u32_at(rest, 0).map(|len| len as usize) {
                let body = rest
                    .get(HEADER_LEN..len)
                    .ok_or(io::ErrorKind::InvalidData)?;
                let field = |at: usize| i32::from(u16::from_ne_bytes([rest[at], rest[at + 1]]));
                if u32_at(rest, 8) == Some(self.sequence) {
                    consistent &= field(6) & libc::NLM_F_DUMP_INTR == 0;
                    if let libc::NLMSG_ERROR | libc::NLMSG_DONE = field(4) {
                        return match u32_at(body, 0).unwrap_or(0) as i32 {
                            0.. => Ok(consistent.then_some(bodies)),
                            error => Err(io::Error::from_raw_os_error(-error)),
                        };
                    }
                    bodies.push(body.to_vec());
                }
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Becomes readable when a link, address, route or neighbour changes.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn watch() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_NEIGH
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV6_ROUTE;
        let fd = open(None)?;
        rustix::net::bind(&fd, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(fd))
    }

    /// Forgets the changes so far, and returns whether there were any.
    pub fn take(&self) -> bool {
        let mut any = false;
        while let Ok(_) | Err(Errno::NOBUFS) = recv(&self.0, &mut [0], RecvFlags::DONTWAIT) {
            any = true;
        }
        any
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link;

    #[test]
    fn the_kernel_lists_the_loopback_interface() {
        let links = link::list(&mut Socket::open().unwrap()).unwrap();
        assert!(links.iter().any(|link| link.index == 1 && link.is_loopback));
    }

    #[test]
    fn the_kernels_error_comes_back() {
        let request =
            Request::new(libc::RTM_GETLINK, 0, &[0; 16]).text(libc::IFLA_IFNAME, "no-such");
        let error = Socket::open().unwrap().change(request).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENODEV));
    }
}
