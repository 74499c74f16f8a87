//! Lets programs in the engine's namespace reach the guest at ::1, which is how pasta passes on a
//! connection to a port that is published there.
//!
//! IPv6 routes nothing from or to ::1, so filters carry such packets between `lo` and the tap. They
//! rewrite both addresses. The client's is chosen to leave the checksums right.

use std::net::{IpAddr, Ipv6Addr};

use runxc_protocol::{Interface, Neighbour, NextHop, Route};

use crate::filters::IPV6_SOURCE;
use crate::tc::{Action, Class, Rewrite, Rule};

pub const LOOPBACK_INDEX: u32 = 1;
const IPV6_DESTINATION: i32 = IPV6_SOURCE + 16;
const LOCALHOST: Ipv6Addr = Ipv6Addr::LOCALHOST;

#[derive(Clone, Debug, PartialEq)]
pub struct Loopback {
    client: Ipv6Addr,
    target: Ipv6Addr,
    mac: [u8; 6],
}

impl Loopback {
    /// `None` if the interface has no IPv6 address beyond its link's.
    pub fn new(interface: &Interface) -> Option<Self> {
        let target = interface
            .addresses
            .iter()
            .find_map(|address| match address.local {
                IpAddr::V6(address) if interface.up && !address.is_unicast_link_local() => {
                    Some(address)
                }
                _ => None,
            })?;
        let mut words = [0xfe80, 0, 0, 0, 0, 0x88, 0, 0];
        // In one's complement, the two must add up to what ::1 and ::1 do.
        let sum: u32 = words
            .iter()
            .chain(&target.segments())
            .map(|&word| u32::from(word))
            .sum();
        words[7] = ((0xffff + 2 - sum % 0xffff) % 0xffff) as u16;
        Some(Self {
            client: words.into(),
            target,
            mac: interface.mac,
        })
    }

    pub fn rule_of_loopback(&self, tap: u32) -> Rule {
        let rewrite = Rewrite {
            mac: self.mac,
            from: self.client,
            to: self.target,
        };
        Rule::new(Class::SentIpv6, Action::SendAs(rewrite, tap))
            .at(IPV6_DESTINATION, &LOCALHOST.octets())
    }

    pub fn rule_of_tap(&self) -> Rule {
        let rewrite = Rewrite {
            mac: [0; 6],
            from: LOCALHOST,
            to: LOCALHOST,
        };
        Rule::new(Class::Ipv6, Action::ReceiveAs(rewrite, LOOPBACK_INDEX))
            .at(IPV6_SOURCE, &self.target.octets())
            .at(IPV6_DESTINATION, &self.client.octets())
    }

    /// The guest's way back. A frame for another MAC address than the tap's would be dropped.
    pub fn for_guest(&self, interface: &str, tap: [u8; 6]) -> (Route, Neighbour) {
        let (interface, address) = (interface.to_owned(), self.client.into());
        let usual = runxc_netlink::route::default_via([0; 4].into(), &interface);
        let route = Route {
            destination: address,
            prefix_len: 128,
            next_hops: vec![NextHop {
                gateway: None,
                ..usual.next_hops[0].clone()
            }],
            table: libc::RT_TABLE_LOCAL.into(),
            ..usual
        };
        (
            route,
            Neighbour {
                interface,
                address,
                mac: tap,
            },
        )
    }
}
