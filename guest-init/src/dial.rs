//! Joins a connection from the host to a TCP port on the guest's loopback.

use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use runxc_protocol::{MAX_CHUNK, Reply, send};
use rustix::net::{self, SendFlags, Shutdown};

/// How often to look whether a host that has stopped sending has gone altogether.
const PROBE_PERIOD: Duration = Duration::from_secs(1);

/// Accepts the request, and copies both ways until the connection is over.
pub fn relay(host: &File, port: u16) -> Result<()> {
    let addresses: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let server = TcpStream::connect(&addresses.map(|address| (address, port).into())[..])
        .with_context(|| format!("connect to port {port}"))?;
    server.set_nodelay(true)?;
    let accept = || send(&mut &*host, &Reply::Done).is_ok();
    Ok(join(host, &File::from(OwnedFd::from(server)), accept)?)
}

/// Copies between the host and a stream socket. `begin` runs once nothing can fail any more.
pub fn join(host: &File, socket: &File, begin: impl FnOnce() -> bool) -> io::Result<()> {
    thread::scope(|scope| {
        let upstream = || {
            let _ = copy(host, socket).and_then(|()| Ok(net::shutdown(socket, Shutdown::Write)?));
            // vsock raises no event for that.
            while net::send(host, &[], SendFlags::NOSIGNAL).is_ok() {
                thread::sleep(PROBE_PERIOD);
            }
            let _ = net::shutdown(socket, Shutdown::Both);
        };
        let builder = thread::Builder::new().stack_size(64 << 10);
        builder.spawn_scoped(scope, upstream)?;
        let whole = begin() && copy(socket, host).is_ok();
        let ended = if whole {
            Shutdown::Write
        } else {
            Shutdown::Both
        };
        let _ = net::shutdown(host, ended);
        Ok(())
    })
}

/// `io::copy` would first try calls that vsock lacks.
fn copy(source: impl AsFd, mut sink: impl Write) -> io::Result<()> {
    // Not zeroed, so that a short exchange touches few pages.
    let mut buffer = Vec::with_capacity(MAX_CHUNK);
    loop {
        buffer.clear();
        let room = rustix::buffer::spare_capacity(&mut buffer);
        if rustix::io::read(&source, room)? == 0 {
            return Ok(());
        }
        sink.write_all(&buffer)?;
    }
}
