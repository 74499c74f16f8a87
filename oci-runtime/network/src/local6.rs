//! Lets programs in the engine's namespace reach the guest over IPv6, at ::1 and at its own
//! addresses. That is how pasta passes on a connection to a port that is published on ::1.
//!
//! IPv6 routes nothing from or to ::1, so filters carry such packets between `lo` and the tap. They
//! rewrite both addresses. The client's is chosen to leave the checksums right.

use std::net::{IpAddr, Ipv6Addr};

use runxc_protocol::{Address, Interface, Neighbour, Route};

use crate::filters::IPV6_SOURCE;
use crate::tc::{Action, Class, Rewrite, Rule};

pub const LOOPBACK_INDEX: u32 = 1;
const IPV6_DESTINATION: i32 = IPV6_SOURCE + 16;

/// The way to one address.
#[derive(Clone, Debug, PartialEq)]
pub struct Loopback {
    /// Both ends have it, as the namespace sees them.
    called: Ipv6Addr,
    client: Ipv6Addr,
    target: Ipv6Addr,
    mac: [u8; 6],
}

impl Loopback {
    /// None if the interface has no IPv6 address beyond its link's.
    pub fn all(interface: &Interface) -> Vec<Self> {
        let routable = |address: &Address| match address.local {
            IpAddr::V6(it) if interface.up && !it.is_unicast_link_local() => Some(it),
            _ => None,
        };
        let own = || interface.addresses.iter().filter_map(routable);
        let localhost = own().take(1).map(|first| (Ipv6Addr::LOCALHOST, first));
        let ways = localhost.chain(own().map(|address| (address, address)));
        let way = |(number, (called, target))| Self {
            called,
            client: client_address(number, called, target),
            target,
            mac: interface.mac,
        };
        (0..).zip(ways).map(way).collect()
    }

    pub fn rule_of_loopback(&self, tap: u32) -> Rule {
        let rewrite = Rewrite {
            mac: self.mac,
            from: self.client,
            to: self.target,
        };
        Rule::new(Class::SentIpv6, Action::SendAs(rewrite, tap))
            .at(IPV6_SOURCE, &self.called.octets())
            .at(IPV6_DESTINATION, &self.called.octets())
    }

    pub fn rule_of_tap(&self) -> Rule {
        let rewrite = Rewrite {
            mac: [0; 6],
            from: self.called,
            to: self.called,
        };
        Rule::new(Class::Ipv6, Action::ReceiveAs(rewrite, LOOPBACK_INDEX))
            .at(IPV6_SOURCE, &self.target.octets())
            .at(IPV6_DESTINATION, &self.client.octets())
    }

    /// The guest's way back. A frame for another MAC address than the tap's would be dropped.
    pub fn for_guest(&self, interface: &str, tap: [u8; 6]) -> (Route, Neighbour) {
        let (interface, address) = (interface.to_owned(), self.client.into());
        let route = Route {
            table: libc::RT_TABLE_LOCAL.into(),
            ..runxc_netlink::route::direct(address, 128, &interface)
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

/// In one's complement.
fn sum(addresses: [Ipv6Addr; 2]) -> u32 {
    let words = addresses.iter().flat_map(Ipv6Addr::segments);
    words.map(u32::from).sum::<u32>() % 0xffff
}

fn client_address(number: u16, called: Ipv6Addr, target: Ipv6Addr) -> Ipv6Addr {
    let ending_in = |last| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0x88, number, last);
    ending_in(((0xffff + sum([called; 2]) - sum([ending_in(0), target])) % 0xffff) as u16)
}

#[test]
fn a_rewrite_keeps_the_checksum() {
    let addresses = ["::1", "2001:db8::2", "fd00:ffff:ffff::ffff"].map(|it| it.parse().unwrap());
    for (called, target) in addresses
        .iter()
        .flat_map(|&one| addresses.map(|other| (one, other)))
    {
        assert_eq!(
            sum([client_address(1, called, target), target]),
            sum([called; 2])
        );
    }
}
