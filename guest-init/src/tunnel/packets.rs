//! Reads and writes the IPv4 packets of the tunnel.

use std::net::SocketAddrV4;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    Icmpv4Type, Ipv4Header, NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice,
};
use runxc_protocol::agent::{Datagram, GATEWAY};

const TIME_TO_LIVE: u8 = 64;
/// How much of a packet an error quotes.
const QUOTED: usize = 128;

pub enum Packet<'a> {
    Tcp(Segment<'a>),
    Udp(Datagram),
    /// It cannot pass, and its sender may be told so.
    Other,
}

pub struct Segment<'a> {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    pub header: TcpHeader,
    payload: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum Unreachable {
    Port,
    Forbidden,
}

pub fn parse(bytes: &[u8]) -> Option<Packet<'_>> {
    let packet = SlicedPacket::from_ip(bytes).ok()?;
    let NetSlice::Ipv4(ip) = packet.net? else {
        return None;
    };
    let from = |port| SocketAddrV4::new(ip.header().source_addr(), port);
    let to = |port| SocketAddrV4::new(ip.header().destination_addr(), port);
    match packet.transport? {
        TransportSlice::Tcp(tcp) => Some(Packet::Tcp(Segment {
            from: from(tcp.source_port()),
            to: to(tcp.destination_port()),
            header: tcp.to_header(),
            payload: tcp.payload(),
        })),
        TransportSlice::Udp(udp) => Some(Packet::Udp(Datagram {
            from: from(udp.source_port()),
            to: to(udp.destination_port()),
            payload: udp.payload().to_vec().into(),
        })),
        TransportSlice::Icmpv4(icmp) => {
            matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)).then_some(Packet::Other)
        }
        _ => None,
    }
}

impl Segment<'_> {
    /// The same segment between other addresses.
    pub fn readdressed(&self, from: SocketAddrV4, to: SocketAddrV4) -> Option<Vec<u8>> {
        let header = TcpHeader {
            source_port: from.port(),
            destination_port: to.port(),
            ..self.header.clone()
        };
        let ip = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), TIME_TO_LIVE);
        let builder = ip.tcp_header(header);
        let mut packet = Vec::with_capacity(builder.size(self.payload.len()));
        builder.write(&mut packet, self.payload).ok()?;
        Some(packet)
    }
}

pub fn udp(Datagram { from, to, payload }: &Datagram) -> Option<Vec<u8>> {
    let ip = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), TIME_TO_LIVE);
    let mut packet = Vec::new();
    (ip.udp(from.port(), to.port()).write(&mut packet, payload)).ok()?;
    Some(packet)
}

/// The ICMP error about a packet.
pub fn unreachable(about: &[u8], why: Unreachable) -> Option<Vec<u8>> {
    let sender = Ipv4Header::from_slice(about).ok()?.0.source;
    let kind = Icmpv4Type::DestinationUnreachable(match why {
        Unreachable::Port => DestUnreachableHeader::Port,
        Unreachable::Forbidden => DestUnreachableHeader::FilterProhibited,
    });
    let builder = PacketBuilder::ipv4(GATEWAY.octets(), sender, TIME_TO_LIVE).icmpv4(kind);
    let mut packet = Vec::new();
    (builder.write(&mut packet, &about[..about.len().min(QUOTED)])).ok()?;
    Some(packet)
}
