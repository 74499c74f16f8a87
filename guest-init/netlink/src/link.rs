//! Network interfaces.

use std::io;

use libc::{IFLA_ADDRESS, IFLA_AF_SPEC, IFLA_IFNAME, IFLA_MASTER, IFLA_MTU};

use crate::message::u32_at;
use crate::{Attributes, Request, Socket};

const FIXED_LEN: usize = 16;
const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `None` unless it carries Ethernet frames.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    pub up: bool,
    pub is_loopback: bool,
    /// Whether it is a port of a bridge or bond.
    pub is_port: bool,
}

pub fn list(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let bodies = socket.dump(Request::new(libc::RTM_GETLINK, 0, &[0; FIXED_LEN]))?;
    Ok(bodies.iter().filter_map(|body| parse(body)).collect())
}

pub(crate) fn parse(body: &[u8]) -> Option<Link> {
    let attributes = Attributes(body.get(FIXED_LEN..)?);
    let is_ethernet = u16::from_ne_bytes([body[2], body[3]]) == libc::ARPHRD_ETHER;
    let mac = attributes.bytes(IFLA_ADDRESS).filter(|_| is_ethernet);
    let flags = u32_at(body, 8)? as i32;
    Some(Link {
        index: u32_at(body, 4)?,
        name: attributes.text(IFLA_IFNAME)?,
        mac: mac.and_then(|mac| mac.try_into().ok()),
        mtu: attributes.u32(IFLA_MTU)?,
        up: flags & libc::IFF_UP != 0,
        is_loopback: flags & libc::IFF_LOOPBACK != 0,
        is_port: attributes.u32(IFLA_MASTER).is_some(),
    })
}

fn request(index: u32, flags: u32, changed_flags: u32) -> Request {
    let fixed = [0, index, flags, changed_flags].map(u32::to_ne_bytes);
    Request::new(libc::RTM_SETLINK, 0, fixed.as_flattened())
}

/// A change to which the caller adds `IFLA_*` attributes.
pub fn edit(index: u32) -> Request {
    request(index, 0, 0)
}

/// As [`edit`], and then takes the interface up or down.
pub fn set_up(index: u32, up: bool) -> Request {
    let flag = libc::IFF_UP as u32;
    request(index, if up { flag } else { 0 }, flag)
}

/// Stops the kernel from making an IPv6 link-local address. It fails where IPv6 is absent.
pub fn no_link_local(index: u32) -> Request {
    let mode = |inet6: Request| inet6.bytes(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
    edit(index).nest(IFLA_AF_SPEC, |spec| spec.nest(libc::AF_INET6 as u16, mode))
}

/// Turns on settings of /proc/sys/net/ipv4/conf/NAME, given as `IPV4_DEVCONF_*`.
pub fn enable_ipv4_settings(index: u32, settings: &[u16]) -> Request {
    let all = |conf| {
        settings
            .iter()
            .fold(conf, |conf: Request, &s| conf.u32(s, 1))
    };
    let inet = |inet: Request| inet.nest(IFLA_INET_CONF, all);
    edit(index).nest(IFLA_AF_SPEC, |spec| spec.nest(libc::AF_INET as u16, inet))
}
