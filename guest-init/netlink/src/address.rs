//! IP addresses of interfaces.

use std::io;

use libc::{IFA_ADDRESS, IFA_BROADCAST, IFA_F_NODAD, IFA_F_NOPREFIXROUTE, IFA_FLAGS, IFA_LOCAL};
use runxc_protocol::Address;

use crate::message::{family, u32_at};
use crate::{Attributes, Request, Socket};

const FIXED_LEN: usize = 8;

/// Each with the index of its interface.
pub fn list(socket: &mut Socket) -> io::Result<Vec<(u32, Address)>> {
    let bodies = socket.dump(Request::new(libc::RTM_GETADDR, 0, &[0; FIXED_LEN]))?;
    Ok(bodies.iter().filter_map(|body| parse(body)).collect())
}

pub(crate) fn parse(body: &[u8]) -> Option<(u32, Address)> {
    let attributes = Attributes(body.get(FIXED_LEN..)?);
    let flags = attributes.u32(IFA_FLAGS).unwrap_or(body[2].into());
    let other_end = attributes.ip(IFA_ADDRESS);
    let local = attributes.ip(IFA_LOCAL).or(other_end)?;
    let address = Address {
        local,
        prefix_len: body[1],
        peer: other_end.filter(|peer| *peer != local),
        broadcast: attributes.ip(IFA_BROADCAST),
        scope: body[3],
        prefix_route: flags & IFA_F_NOPREFIXROUTE == 0,
    };
    (flags & libc::IFA_F_DADFAILED == 0).then_some((u32_at(body, 4)?, address))
}

/// The address is usable at once: finding duplicates is left to whoever assigned it.
pub fn add(index: u32, address: &Address) -> Request {
    let no_route = if address.prefix_route {
        0
    } else {
        IFA_F_NOPREFIXROUTE
    };
    let no_check = if address.local.is_ipv6() {
        IFA_F_NODAD
    } else {
        0
    };
    request(libc::RTM_NEWADDR, libc::NLM_F_CREATE, index, address)
        .ip(IFA_BROADCAST, address.broadcast)
        .u32(IFA_FLAGS, no_route | no_check)
}

pub fn delete(index: u32, address: &Address) -> Request {
    request(libc::RTM_DELADDR, 0, index, address)
}

fn request(kind: u16, flags: i32, index: u32, address: &Address) -> Request {
    let start = [family(address.local), address.prefix_len, 0, address.scope];
    Request::new(kind, flags, &[start, index.to_ne_bytes()].concat())
        .ip(IFA_LOCAL, Some(address.local))
        .ip(IFA_ADDRESS, address.peer.or(Some(address.local)))
}

/// With a route to its subnet.
pub fn ipv4(local: std::net::Ipv4Addr, prefix_len: u8) -> Address {
    Address {
        local: local.into(),
        prefix_len,
        peer: None,
        broadcast: None,
        scope: libc::RT_SCOPE_UNIVERSE,
        prefix_route: true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_the_round_trip() {
        let address = Address {
            local: [10, 0, 0, 2].into(),
            prefix_len: 32,
            peer: Some([10, 0, 0, 1].into()),
            broadcast: Some([10, 0, 0, 255].into()),
            scope: libc::RT_SCOPE_LINK,
            prefix_route: false,
        };
        assert_eq!(parse(add(3, &address).body()), Some((3, address)));
    }
}
