//! Joins a connection from the host to a TCP port on the guest's loopback.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use runxc_protocol::{MAX_CHUNK, Reply, send};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

use crate::sys;

/// How often to look whether a host that has stopped sending has gone altogether.
const PROBE_PERIOD: Duration = Duration::from_secs(1);

/// Accepts the request, and copies both ways until the connection is over.
pub fn relay(host: &File, port: u16) -> Result<()> {
    let addresses: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let server = TcpStream::connect(&addresses.map(|address| (address, port).into())[..])
        .with_context(|| format!("connect to port {port}"))?;
    server.set_nodelay(true)?;
    send(&mut &*host, &Reply::Done)?;
    join(host, &File::from(OwnedFd::from(server)));
    Ok(())
}

/// Copies between the host and a stream socket, until both have finished or the host has gone.
pub fn join(host: &File, socket: &File) {
    let (mut inward, mut outward) = (Flow::new(host, socket), Flow::new(socket, host));
    while inward.is_open || outward.is_open {
        let open = [&inward, &outward].into_iter().filter(|flow| flow.is_open);
        let mut awaited = Vec::from_iter(open.map(Flow::awaited));
        let limit = (!inward.is_open).then_some(PROBE_PERIOD);
        let Ok(count) = sys::poll(&mut awaited, limit) else {
            break;
        };
        let mut ready = awaited.iter().map(|fd| !fd.revents().is_empty());
        if inward.is_open && ready.next() == Some(true) {
            // A socket that takes no more may still have something to say.
            let _ = inward.advance();
        }
        let has_failed = ready.next() == Some(true) && outward.advance().is_err();
        // vsock raises no event when the host closes after a shutdown.
        if has_failed || count == 0 && net::send(host, &[], SendFlags::NOSIGNAL).is_err() {
            break;
        }
    }
    for end in [host, socket] {
        // It fails for one whose peer has gone.
        let _ = net::shutdown(end, Shutdown::Both);
    }
}

/// One direction of a connection.
struct Flow<'a> {
    source: &'a File,
    sink: &'a File,
    /// Never zeroed, so that a short exchange touches few pages.
    unsent: Vec<u8>,
    is_open: bool,
}

impl<'a> Flow<'a> {
    fn new(source: &'a File, sink: &'a File) -> Self {
        Self {
            source,
            sink,
            unsent: Vec::with_capacity(MAX_CHUNK),
            is_open: true,
        }
    }

    fn awaited(&self) -> PollFd<'a> {
        match self.unsent.is_empty() {
            true => PollFd::new(self.source, PollFlags::IN),
            false => PollFd::new(self.sink, PollFlags::OUT),
        }
    }

    /// An error closes the flow, as the source's end does.
    fn advance(&mut self) -> io::Result<()> {
        match self.copy() {
            Ok(()) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(error) => {
                self.is_open = false;
                Err(error.into())
            }
        }
    }

    fn copy(&mut self) -> rustix::io::Result<()> {
        if self.unsent.is_empty() {
            let room = spare_capacity(&mut self.unsent);
            if net::recv(self.source, room, RecvFlags::DONTWAIT)?.0 == 0 {
                self.is_open = false;
                return net::shutdown(self.sink, Shutdown::Write);
            }
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = net::send(self.sink, &self.unsent, flags)?;
        self.unsent.drain(..sent);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::thread::{self, JoinHandle};

    use super::*;

    fn joined() -> (UnixStream, UnixStream, JoinHandle<()>) {
        let [(host, near), (server, far)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let [near, far] = [near, far].map(|end| File::from(OwnedFd::from(end)));
        (host, server, thread::spawn(move || join(&near, &far)))
    }

    #[test]
    fn a_full_direction_does_not_hold_up_the_other() {
        let (host, server, relay) = joined();
        let sent = Vec::from_iter((0..4 << 20).map(|index: u32| (index % 251) as u8));
        let send = |mut end: &UnixStream| {
            end.write_all(&sent).unwrap();
            end.shutdown(std::net::Shutdown::Write).unwrap();
        };
        thread::scope(|scope| {
            scope.spawn(|| send(&host));
            scope.spawn(|| send(&server));
            for mut end in [&host, &server] {
                let mut received = Vec::new();
                end.read_to_end(&mut received).unwrap();
                assert!(received == sent);
            }
        });
        relay.join().unwrap();
    }

    #[test]
    fn a_silent_server_is_left_once_the_host_has_gone() {
        let (host, mut server, relay) = joined();
        drop(host);
        relay.join().unwrap();
        assert_eq!(
            server.write(b"x").unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
    }
}
