//! The listening sockets that a container inherits from the host, as in socket activation.
//!
//! Each lives in a network namespace of its own, in which every address is local. So it can have
//! the address that it has on the host, and so can its clients.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use runxc_netlink::{Socket, link, route};
use runxc_protocol::{Caller, Route};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::{connect_as, unix_socket};
use crate::sys;

const UNIX_NAME: &[u8] = b"inherited";

static ALL: Mutex<BTreeMap<(String, u32), Inherited>> = Mutex::new(BTreeMap::new());

struct Inherited {
    namespace: Arc<File>,
    /// Until the container has it.
    socket: Option<OwnedFd>,
}

/// The calling thread is left in the socket's namespace.
pub fn inherit(key: (String, u32), address: Option<SocketAddr>, is_blocking: bool) -> Result<()> {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    let socket = match address {
        Some(address) => {
            make_all_addresses_local().context("set up a network for an inherited socket")?;
            bound_tcp_socket(address.ip(), address.port())?
        }
        None => {
            let socket = unix_socket(SocketType::STREAM)?;
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(UNIX_NAME)?)?;
            socket
        }
    };
    net::listen(&socket, libc::SOMAXCONN)?;
    rustix::io::ioctl_fionbio(&socket, !is_blocking)?;
    let inherited = Inherited {
        namespace: File::open("/proc/thread-self/ns/net")?.into(),
        socket: Some(socket),
    };
    sys::lock(&ALL).insert(key, inherited);
    Ok(())
}

/// With their numbers.
pub fn take_inherited(id: &str) -> Vec<(u32, OwnedFd)> {
    let mut all = sys::lock(&ALL);
    let own = all.iter_mut().filter(|((owner, _), _)| owner == id);
    own.filter_map(|((_, number), it)| Some((*number, it.socket.take()?)))
        .collect()
}

pub fn forget(id: &str) {
    sys::lock(&ALL).retain(|(owner, _), _| owner != id);
}

pub fn connect(id: String, number: u32, caller: Caller) -> Result<OwnedFd> {
    let namespace = sys::lock(&ALL)
        .get(&(id, number))
        .map(|it| it.namespace.clone());
    move_into_link_name_space(namespace.context("no such socket")?.as_fd(), None)?;
    let Caller::Tcp { from, to } = caller else {
        return Ok(connect_as(
            caller,
            &SocketAddrUnix::new_abstract_name(UNIX_NAME)?,
        )?);
    };
    let socket = bound_tcp_socket(from.ip().to_canonical(), 0)?;
    net::connect(&socket, &on_loopback(to.ip().to_canonical(), to.port()))?;
    net::sockopt::set_tcp_nodelay(&socket, true)?;
    Ok(socket)
}

/// A link-local address needs an interface.
fn on_loopback(ip: IpAddr, port: u16) -> SocketAddr {
    let mut address = SocketAddr::new(ip, port);
    if let SocketAddr::V6(address) = &mut address {
        address.set_scope_id(1);
    }
    address
}

fn bound_tcp_socket(ip: IpAddr, port: u16) -> Result<OwnedFd> {
    let family = if ip.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &on_loopback(ip, port))?;
    Ok(socket)
}

fn make_all_addresses_local() -> Result<()> {
    sys::set("/proc/sys/net/ipv6/ip_nonlocal_bind", 1)?;
    let mut socket = Socket::open()?;
    socket.change(link::set_up(1, true))?;
    let links = link::list(&mut socket)?;
    for destination in [
        Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::from(Ipv6Addr::UNSPECIFIED),
    ] {
        let local = Route {
            table: libc::RT_TABLE_LOCAL.into(),
            scope: libc::RT_SCOPE_HOST,
            kind: libc::RTN_LOCAL,
            ..route::direct(destination, 0, "lo")
        };
        socket.change(route::append(&local, &links)?)?;
    }
    Ok(())
}
