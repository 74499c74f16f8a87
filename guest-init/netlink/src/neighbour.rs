//! Permanent ARP and neighbour discovery entries.

use std::io;

use libc::{NDA_DST, NDA_LLADDR, NUD_PERMANENT};
use runxc_protocol::Neighbour;

use crate::link::Link;
use crate::message::{family, u32_at};
use crate::{Attributes, Request, Socket};

const FIXED_LEN: usize = 12;

/// Those on `links`.
pub fn list(socket: &mut Socket, links: &[Link]) -> io::Result<Vec<Neighbour>> {
    let bodies = socket.dump(Request::new(libc::RTM_GETNEIGH, 0, &[0; FIXED_LEN]))?;
    Ok(bodies.iter().filter_map(|b| parse(b, links)).collect())
}

pub(crate) fn parse(body: &[u8], links: &[Link]) -> Option<Neighbour> {
    let attributes = Attributes(body.get(FIXED_LEN..)?);
    let index = u32_at(body, 4)?;
    let neighbour = Neighbour {
        interface: links.iter().find(|link| link.index == index)?.name.clone(),
        address: attributes.ip(NDA_DST)?,
        mac: attributes.bytes(NDA_LLADDR)?.try_into().ok()?,
    };
    (u16::from_ne_bytes([body[8], body[9]]) & NUD_PERMANENT != 0).then_some(neighbour)
}

pub fn add(index: u32, neighbour: &Neighbour) -> Request {
    let flags = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
    request(libc::RTM_NEWNEIGH, flags, index, neighbour).bytes(NDA_LLADDR, &neighbour.mac)
}

pub fn delete(index: u32, neighbour: &Neighbour) -> Request {
    request(libc::RTM_DELNEIGH, 0, index, neighbour)
}

fn request(kind: u16, flags: i32, index: u32, neighbour: &Neighbour) -> Request {
    let fixed = [
        family(neighbour.address).into(),
        index,
        NUD_PERMANENT.into(),
    ];
    Request::new(kind, flags, fixed.map(u32::to_le_bytes).as_flattened())
        .ip(NDA_DST, Some(neighbour.address))
}
