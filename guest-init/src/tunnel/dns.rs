//! The resolver at the gateway. The host is given only names, and gives back only IPv4 addresses.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use runxc_protocol::agent::Outbound;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

/// Beyond these the oldest is dropped, and its client asks again.
const MAX_QUERIES: u16 = 256;
/// So that an answer fits in 512 bytes.
const MAX_ADDRESSES: usize = 12;
const TIME_TO_LIVE: u32 = 30;

/// A client, and what to send it.
pub type Answer = (SocketAddrV4, Vec<u8>);

#[derive(Default)]
pub struct Queries {
    waiting: BTreeMap<u16, (SocketAddrV4, Vec<u8>)>,
    last: u16,
    pub own_name: String,
}

impl Queries {
    /// Returns the question for the host, or at once the answer to one that the host is not needed for.
    pub fn ask(&mut self, client: SocketAddrV4, bytes: &[u8]) -> Option<Result<Outbound, Answer>> {
        let packet = Packet::parse(bytes).ok()?;
        let question = packet.questions.first()?;
        let (name, is_for_address) = (question.qname.to_string(), question.qtype == TYPE::A.into());
        if !is_for_address || name.eq_ignore_ascii_case(&self.own_name) {
            let own = is_for_address.then_some(Ipv4Addr::LOCALHOST);
            return Some(Err((client, reply(bytes, RCODE::NoError, own.as_slice())?)));
        }
        self.last = self.last.wrapping_add(1);
        self.waiting.remove(&self.last.wrapping_sub(MAX_QUERIES));
        self.waiting.insert(self.last, (client, bytes.into()));
        Some(Ok(Outbound::Resolve {
            query: self.last,
            name,
        }))
    }

    pub fn answer(&mut self, query: u16, addresses: &[Ipv4Addr]) -> Option<Answer> {
        let (client, bytes) = self.waiting.remove(&query)?;
        let code = match addresses {
            [] => RCODE::NameError,
            _ => RCODE::NoError,
        };
        Some((client, reply(&bytes, code, addresses)?))
    }
}

fn reply(query: &[u8], code: RCODE, addresses: &[Ipv4Addr]) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok()?;
    let (mut reply, question) = (Packet::new_reply(query.id()), query.questions.first()?);
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    *reply.rcode_mut() = code;
    reply.questions.push(question.clone());
    for &address in addresses.iter().take(MAX_ADDRESSES) {
        let (name, data) = (question.qname.clone(), RData::A(address.into()));
        (reply.answers).push(ResourceRecord::new(name, CLASS::IN, TIME_TO_LIVE, data));
    }
    reply.build_bytes_vec_compressed().ok()
}
