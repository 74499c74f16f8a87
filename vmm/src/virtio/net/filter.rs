//! Keeps a guest from sending in another's name.
//!
//! It passes what a process without CAP_NET_RAW and CAP_NET_ADMIN could make
//! Linux send: IP, ARP and neighbour discovery, from the interface's addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::HEADER_LEN;

const NEEDS_CHECKSUM: u8 = 1;
const ETHERNET_LEN: usize = 14;
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
/// Ethernet and IPv4, with the lengths of their addresses.
const ARP_KIND: [u8; 6] = [0, 1, 0x08, 0x00, 6, 4];

const HOP_BY_HOP: u8 = 0;
const ICMP: u8 = 1;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const ICMPV6: u8 = 58;
const DESTINATION_OPTIONS: u8 = 60;

const ICMP_REDIRECT: u8 = 5;
const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
const LINK_ADDRESS_OPTIONS: [u8; 2] = [1, 2];

pub struct Identity<'a> {
    pub mac: [u8; 6],
    pub addresses: &'a [IpAddr],
}

impl Identity<'_> {
    /// `packet` is a virtio-net header and its frame, out of the guest's reach.
    pub fn may_send(&self, packet: &[u8]) -> bool {
        self.check(packet).is_some()
    }

    fn check(&self, packet: &[u8]) -> Option<()> {
        let (header, frame) = packet.split_at_checked(HEADER_LEN)?;
        require(field(frame, 6)? == self.mac)?;
        let payload = frame.get(ETHERNET_LEN..)?;
        let checked = match field(frame, 12)? {
            IPV4 => self.ipv4(payload)?,
            IPV6 => self.ipv6(payload)?,
            ARP => self.arp(payload)?,
            _ => return None,
        };
        // The host writes an offloaded checksum wherever the guest says, which
        // must not be over anything that was checked.
        let checksum_start = usize::from(u16::from_le_bytes(field(header, 6)?));
        require(header[0] & NEEDS_CHECKSUM == 0 || checksum_start >= ETHERNET_LEN + checked)
    }

    fn owns(&self, address: impl Into<IpAddr>) -> bool {
        let address = address.into();
        let [a, b, c, d, e, f] = self.mac;
        let link_local = [
            0xfe,
            0x80,
            0,
            0,
            0,
            0,
            0,
            0,
            a ^ 2,
            b,
            c,
            0xff,
            0xfe,
            d,
            e,
            f,
        ];
        self.addresses.contains(&address) || address == IpAddr::from(link_local)
    }

    /// This and the next two return how many bytes their verdict rests on.
    fn arp(&self, packet: &[u8]) -> Option<usize> {
        let sender = Ipv4Addr::from(field::<4>(packet, 14)?);
        require(field(packet, 0)? == ARP_KIND && field(packet, 8)? == self.mac)?;
        require(self.owns(sender) || sender.is_unspecified())?;
        Some(packet.len())
    }

    fn ipv4(&self, packet: &[u8]) -> Option<usize> {
        let header: [u8; 20] = field(packet, 0)?;
        let header_len = usize::from(header[0] & 0xf) * 4;
        require(header[0] >> 4 == 4 && header_len >= 20 && self.owns(field::<4>(packet, 12)?))?;
        let is_first_fragment = u16::from_be_bytes(field(packet, 6)?) & 0x1fff == 0;
        if header[9] == ICMP && is_first_fragment {
            require(*packet.get(header_len)? != ICMP_REDIRECT)?;
            return Some(packet.len());
        }
        Some(header_len)
    }

    fn ipv6(&self, packet: &[u8]) -> Option<usize> {
        let header: [u8; 40] = field(packet, 0)?;
        let source = Ipv6Addr::from(field::<16>(packet, 8)?);
        let owned = self.owns(source);
        require(header[0] >> 4 == 6)?;
        let (mut protocol, mut offset) = (header[6], header.len());
        while let HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS = protocol
        {
            let [next, len, high, low] = field(packet, offset)?;
            offset += match protocol {
                // A later fragment holds no header.
                FRAGMENT if u16::from_be_bytes([high, low]) >> 3 != 0 => {
                    return owned.then_some(packet.len());
                }
                FRAGMENT => 8,
                AUTHENTICATION => (usize::from(len) + 2) * 4,
                _ => (usize::from(len) + 1) * 8,
            };
            protocol = next;
        }
        if protocol != ICMPV6 {
            return owned.then_some(offset);
        }
        // An interface has no address yet when it checks for duplicates.
        require(owned || source.is_unspecified())?;
        let end = header.len() + usize::from(u16::from_be_bytes(field(packet, 4)?));
        self.icmpv6(packet.get(offset..end)?)?;
        Some(packet.len())
    }

    fn icmpv6(&self, message: &[u8]) -> Option<()> {
        let mut options = match *message.first()? {
            ROUTER_ADVERTISEMENT | REDIRECT => return None,
            NEIGHBOUR_ADVERTISEMENT if !self.owns(field::<16>(message, 8)?) => return None,
            NEIGHBOUR_ADVERTISEMENT | NEIGHBOUR_SOLICITATION => message.get(24..)?,
            ROUTER_SOLICITATION => message.get(8..)?,
            _ => return Some(()),
        };
        while let [kind, len, ..] = *options {
            require(
                len > 0
                    && (!LINK_ADDRESS_OPTIONS.contains(&kind) || field(options, 2)? == self.mac),
            )?;
            options = options.get(usize::from(len) * 8..)?;
        }
        Some(())
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
