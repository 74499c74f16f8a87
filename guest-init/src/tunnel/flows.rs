//! The TCP connections in the tunnel. Inside the guest, each comes from the gateway's port that has
//! its number.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;

use runxc_protocol::agent::GATEWAY;

use super::ADDRESS;
use super::packets::{self, Packet, Segment};

/// A closed flow is kept until its number comes round again, for its last packets.
const NUMBERS: u16 = 2048;

#[derive(Default)]
pub struct Flows {
    all: BTreeMap<u16, Flow>,
    /// By the program's address, and its destination.
    numbers: BTreeMap<(SocketAddrV4, SocketAddrV4), u16>,
    last: u16,
}

struct Flow {
    ends: (SocketAddrV4, SocketAddrV4),
    /// Tells a repeated first packet from a new connection between the same ends.
    sequence: u32,
    state: State,
}

enum State {
    /// With its first packet.
    Waiting(Vec<u8>),
    /// With guest-init's port.
    Open(u16),
    Closed(u16),
}

pub enum Verdict {
    Pass(Vec<u8>),
    Ask { flow: u16, to: SocketAddrV4 },
}

impl Flows {
    /// `None` drops the packet.
    pub fn route(&mut self, segment: &Segment, packet: &[u8]) -> Option<Verdict> {
        let (ends, header) = ((segment.from, segment.to), &segment.header);
        let is_first = header.syn && !header.ack;
        if *segment.to.ip() == GATEWAY && !is_first {
            let (program, destination) = self.all.get(&segment.to.port())?.ends;
            return segment.readdressed(destination, program).map(Verdict::Pass);
        }
        let known = (self.numbers.get(&ends)).and_then(|&n| Some((n, self.all.get(&n)?)));
        match known.filter(|(_, flow)| !is_first || flow.sequence == header.sequence_number) {
            Some((number, flow)) => flow.inward(number, segment).map(Verdict::Pass),
            None if is_first => {
                let flow = self.free_number()?;
                let new = Flow {
                    ends,
                    sequence: header.sequence_number,
                    state: State::Waiting(packet.into()),
                };
                self.all.insert(flow, new);
                self.numbers.insert(ends, flow);
                Some(Verdict::Ask { flow, to: ends.1 })
            }
            None => None,
        }
    }

    fn free_number(&mut self) -> Option<u16> {
        let is_closed = |flow: &Flow| matches!(flow.state, State::Closed(_));
        let mut numbers = (self.last..self.last + NUMBERS).map(|n| n % NUMBERS + 1);
        self.last = numbers.find(|number| self.all.get(number).is_none_or(is_closed))?;
        self.remove(self.last);
        Some(self.last)
    }

    fn remove(&mut self, number: u16) -> Option<Flow> {
        let flow = self.all.remove(&number)?;
        if self.numbers.get(&flow.ends) == Some(&number) {
            self.numbers.remove(&flow.ends);
        }
        Some(flow)
    }

    /// Returns the first packet, addressed to `port`.
    pub fn open(&mut self, number: u16, port: u16) -> Option<Vec<u8>> {
        let flow = self.all.get_mut(&number)?;
        let State::Waiting(first) = std::mem::replace(&mut flow.state, State::Open(port)) else {
            return None;
        };
        match packets::parse(&first)? {
            Packet::Tcp(segment) => flow.inward(number, &segment),
            _ => None,
        }
    }

    pub fn close(&mut self, number: u16) {
        match self.all.get_mut(&number).map(|flow| &mut flow.state) {
            Some(state @ &mut State::Open(port)) => *state = State::Closed(port),
            _ => drop(self.remove(number)),
        }
    }

    /// Returns the first packet.
    pub fn refuse(&mut self, number: u16) -> Option<Vec<u8>> {
        match self.remove(number)?.state {
            State::Waiting(first) => Some(first),
            _ => None,
        }
    }

    /// Their first packets are sent again, and make new flows.
    pub fn forget_waiting(&mut self) {
        (self.all).retain(|_, flow| !matches!(flow.state, State::Waiting(_)));
        (self.numbers).retain(|_, number| self.all.contains_key(number));
    }
}

impl Flow {
    fn inward(&self, number: u16, segment: &Segment) -> Option<Vec<u8>> {
        let (State::Open(port) | State::Closed(port)) = self.state else {
            return None;
        };
        let from = SocketAddrV4::new(GATEWAY, number);
        segment.readdressed(from, SocketAddrV4::new(ADDRESS, port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(flows: &mut Flows, from: &str, to: &str, syn: Option<u32>) -> Option<Verdict> {
        let [from, to] = [from, to].map(|text| text.parse::<SocketAddrV4>().unwrap());
        let ip = etherparse::PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 1);
        let tcp = ip.tcp(from.port(), to.port(), syn.unwrap_or(0), 1);
        let (tcp, mut bytes) = (if syn.is_some() { tcp.syn() } else { tcp }, Vec::new());
        tcp.write(&mut bytes, &[]).unwrap();
        match packets::parse(&bytes) {
            Some(Packet::Tcp(segment)) => flows.route(&segment, &bytes),
            _ => panic!("that is no segment"),
        }
    }

    fn ends(verdict: Option<Verdict>) -> String {
        match verdict {
            Some(Verdict::Pass(bytes)) => match packets::parse(&bytes) {
                Some(Packet::Tcp(segment)) => format!("{} {}", segment.from, segment.to),
                _ => panic!("that is no segment"),
            },
            Some(Verdict::Ask { flow, to }) => format!("{flow} {to}?"),
            None => "dropped".into(),
        }
    }

    #[test]
    fn packets_pass_only_once_the_host_has_connected() {
        let (flows, program, far) = (&mut Flows::default(), "169.254.0.21:5", "192.0.2.1:80");
        assert_eq!(ends(route(flows, program, far, None)), "dropped");
        assert_eq!(ends(route(flows, program, far, Some(7))), "1 192.0.2.1:80?");
        assert_eq!(ends(route(flows, program, far, Some(7))), "dropped");
        let inward = "169.254.0.22:1 169.254.0.21:99";
        assert_eq!(ends(flows.open(1, 99).map(Verdict::Pass)), inward);
        flows.close(1);
        assert_eq!(ends(route(flows, program, far, None)), inward);
        let back = route(flows, "169.254.0.21:99", "169.254.0.22:1", None);
        assert_eq!(ends(back), format!("{far} {program}"));
        assert_eq!(ends(route(flows, program, far, Some(8))), "2 192.0.2.1:80?");
    }

    #[test]
    fn only_closed_flows_give_their_numbers_up() {
        let flows = &mut Flows::default();
        let connect = |flows: &mut Flows, n| ends(route(flows, "1.1.1.1:1", "2.2.2.2:2", Some(n)));
        (0..NUMBERS).for_each(|n| assert_ne!(connect(flows, n.into()), "dropped"));
        assert_eq!(connect(flows, 9999), "dropped");
        flows.open(5, 99).unwrap();
        flows.close(5);
        assert_eq!(connect(flows, 9999), "5 2.2.2.2:2?");
    }
}
