//! Reads the network of the engine's namespace.

use std::collections::BTreeMap;
use std::net::IpAddr;

use runxc_netlink::link::{self, Link};
use runxc_netlink::{Socket, address, neighbour, route};
use runxc_protocol::{Address, Interface, Neighbour, Route};

use crate::{Doing, Error, tap};

pub struct Snapshot {
    /// The interfaces that go to the guest, and their addresses, by index.
    pub links: BTreeMap<u32, (Link, Vec<Address>)>,
    pub routes: Vec<Route>,
    pub neighbours: Vec<Neighbour>,
    pub tap_count: usize,
    /// An interface that is in use, but that no tap can stand for.
    pub unsupported: Option<String>,
}

impl Snapshot {
    pub fn read(socket: &mut Socket) -> Result<Self, Error> {
        let mut links = link::list(socket).doing("list interfaces")?;
        let addresses = address::list(socket).doing("list addresses")?;
        let addresses_of = |index| addresses.iter().filter(move |a| a.0 == index).map(|a| &a.1);
        let tap_count = links.extract_if(.., |link| tap::is_tap(link)).count();
        links.retain(|link| !link.is_port);
        // Tunnel modules put an idle device in every namespace.
        let unsupported = links
            .extract_if(.., |link| link.mac.is_none() && !link.is_loopback)
            .filter(|link| link.up && addresses_of(link.index).next().is_some())
            .last();

        let mut routes = route::list(socket, &links).doing("list routes")?;
        routes.retain(|route| route.table != u32::from(libc::RT_TABLE_LOCAL));
        let derived: Vec<_> = routes
            .extract_if(.., |r| r.protocol == libc::RTPROT_KERNEL)
            .collect();
        links.retain(|link| !link.is_loopback);
        let neighbours = neighbour::list(socket, &links).doing("list neighbours")?;

        let with_addresses = |link: Link| {
            let mirrored = |address: &Address| Address {
                prefix_route: has_prefix_route(&link, address, &derived),
                ..address.clone()
            };
            let addresses = addresses_of(link.index).map(mirrored).collect();
            (link.index, (link, addresses))
        };
        let links: BTreeMap<_, (Link, Vec<_>)> = links.into_iter().map(with_addresses).collect();
        // pasta copies a route that came with an address, but to an address that brings none.
        routes.extend(
            derived
                .iter()
                .filter(|route| needs_copying(route, &links))
                .cloned(),
        );
        Ok(Self {
            links,
            routes,
            neighbours,
            tap_count,
            unsupported: unsupported.map(|link| link.name),
        })
    }
}

pub fn interface(link: &Link, addresses: &[Address], slot: u8) -> Interface {
    Interface {
        name: link.name.clone(),
        slot,
        mac: link.mac.unwrap_or_default(),
        mtu: link.mtu,
        up: link.up,
        addresses: addresses.into(),
    }
}

/// Some network plugins delete the route that came with an address.
fn has_prefix_route(link: &Link, address: &Address, derived: &[Route]) -> bool {
    let never_had_one = !link.up || (address.local.is_ipv4() && address.prefix_len == 32);
    let is_its_route = |route| is_prefix_route(route, link, address);
    address.prefix_route && (never_had_one || derived.iter().any(is_its_route))
}

/// Whether the guest's kernel would not make this route of the host's kernel by itself.
fn needs_copying(route: &Route, links: &BTreeMap<u32, (Link, Vec<Address>)>) -> bool {
    links.values().any(|(link, addresses)| {
        let brings_it =
            |address: &Address| address.prefix_route && is_prefix_route(route, link, address);
        leads_through(route, link) && !addresses.iter().any(brings_it)
    })
}

fn leads_through(route: &Route, link: &Link) -> bool {
    route.next_hops.iter().any(|hop| hop.interface == link.name)
}

fn is_prefix_route(route: &Route, link: &Link, address: &Address) -> bool {
    let target = address.peer.unwrap_or(address.local);
    route.prefix_len == address.prefix_len
        && leads_through(route, link)
        && prefix(route.destination, route.prefix_len) == prefix(target, route.prefix_len)
}

fn prefix(address: IpAddr, len: u8) -> (bool, u128) {
    let bits = match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    };
    (
        address.is_ipv4(),
        bits & !u128::MAX.unbounded_shr(len.into()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_ignore_the_host_part() {
        let of = |address: &str, len| prefix(address.parse().unwrap(), len);
        assert_eq!(of("10.1.2.3", 23), of("10.1.3.0", 23));
        assert_ne!(of("10.1.2.3", 24), of("10.1.3.0", 24));
        assert_ne!(of("fd00::1", 128), of("fd00::2", 128));
        assert_ne!(of("0.0.0.0", 0), of("::", 0));
    }
}
