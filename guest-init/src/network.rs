//! Makes the guest's network match the engine's.
//!
//! Only differences from the last request are applied, so what a container has added stays.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;

use anyhow::{Context, Result};
use runxc_netlink::link::{self, Link};
use runxc_netlink::{Socket, address, neighbour, route};
use runxc_protocol::{Interface, Network, Route};

use crate::sys::log_failure;
use crate::{offload, slots, sys};

const LOOPBACK_INDEX: u32 = 1;

struct State {
    /// By slot: the device's index, and what it was last set to.
    devices: BTreeMap<u8, (u32, Option<Interface>)>,
    last: Option<Network>,
}

static STATE: Mutex<State> = Mutex::new(State {
    devices: BTreeMap::new(),
    last: None,
});

pub fn start() -> Result<()> {
    // The engine's namespace has checked the addresses, and follows router advertisements.
    sys::set("/proc/sys/net/ipv6/conf/default/accept_ra", 0)?;
    // Deleting an address must not take the others of its subnet along.
    sys::set("/proc/sys/net/ipv4/conf/all/promote_secondaries", 1)?;
    Socket::open()
        .and_then(|mut socket| socket.change(link::set_up(LOOPBACK_INDEX, true)))
        .context("bring lo up")
}

pub fn apply(wanted: Network) -> Result<()> {
    let mut state = sys::lock(&STATE);
    let mut socket = Socket::open()?;
    // After a failure there is no last network, and everything is added again.
    let last = state.last.take().unwrap_or_default();
    withdraw(&mut socket, &last, &wanted)?;

    let is_wanted = |slot: &u8| wanted.interfaces.iter().any(|i| i.slot == *slot);
    for (slot, _) in state.devices.extract_if(.., |slot, _| !is_wanted(slot)) {
        slots::release(slot.into())?;
    }
    for interface in &wanted.interfaces {
        state
            .configure(&mut socket, interface)
            .with_context(|| format!("set up interface {}", interface.name))?;
    }
    // A change to an interface can flush its routes and neighbours.
    let kept = match last.interfaces == wanted.interfaces {
        true => last,
        false => Network::default(),
    };
    extend(&mut socket, &kept, &wanted)?;
    state.last = Some(wanted);
    Ok(())
}

/// Tells the neighbours where the guest's addresses are now, and forgets where theirs were. Linux
/// does both whenever an interface is given a MAC address, even the one that it has.
pub fn announce() -> Result<()> {
    let state = sys::lock(&STATE);
    if state.devices.is_empty() {
        return Ok(());
    }
    sys::set("/proc/sys/net/ipv4/conf/all/arp_notify", 1)?;
    sys::set("/proc/sys/net/ipv6/conf/all/ndisc_notify", 1)?;
    let mut socket = Socket::open()?;
    for (index, interface) in state.devices.values() {
        if let Some(Interface { mac, .. }) = interface {
            // The container may have removed it.
            let _ = socket.change(link::edit(*index).bytes(libc::IFLA_ADDRESS, mac));
        }
    }
    match &state.last {
        Some(last) if !last.neighbours.is_empty() => extend(&mut socket, &Network::default(), last),
        _ => Ok(()),
    }
}

impl State {
    fn configure(&mut self, socket: &mut Socket, wanted: &Interface) -> Result<()> {
        let (index, last) = match self.devices.entry(wanted.slot) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // The network slots are the first devices.
                let index = slots::probe(wanted.slot.into(), "net", "ifindex")?.parse()?;
                socket.change(link::no_link_local(index))?;
                offload::stop_merging_segments(index).context("turn GRO off")?;
                entry.insert((index, None))
            }
        };
        if last.as_ref() == Some(wanted) {
            return Ok(());
        }
        let mut change = link::set_up(*index, wanted.up)
            .text(libc::IFLA_IFNAME, &wanted.name)
            .u32(libc::IFLA_MTU, wanted.mtu);
        if last.as_ref().is_none_or(|last| last.mac != wanted.mac) {
            change = change.bytes(libc::IFLA_ADDRESS, &wanted.mac);
        }
        socket.change(change)?;
        let before = last.as_ref().map_or(&[][..], |last| &last.addresses);
        for old in missing_from(&wanted.addresses, before) {
            log_failure(
                "remove an address",
                socket.remove(address::delete(*index, old)),
            );
        }
        for new in &wanted.addresses {
            match socket.ensure(address::add(*index, new)) {
                // A sysctl of the container has turned IPv6 off.
                Err(error) if error.raw_os_error() == Some(libc::EACCES) => {}
                result => result.with_context(|| format!("add address {}", new.local))?,
            }
        }
        *last = Some(wanted.clone());
        Ok(())
    }
}

/// Deletes routes and neighbours. Those that have gone already are no error.
fn withdraw(socket: &mut Socket, last: &Network, wanted: &Network) -> Result<()> {
    let links = link::list(socket)?;
    for old in missing_from(&wanted.routes, &last.routes) {
        // There is no request for one that went with its interface.
        if let Ok(request) = route::delete(old, &links) {
            log_failure("remove a route", socket.remove(request));
        }
    }
    for old in missing_from(&wanted.neighbours, &last.neighbours) {
        if let Some(index) = index_of(&old.interface, &links) {
            log_failure(
                "remove a neighbour",
                socket.remove(neighbour::delete(index, old)),
            );
        }
    }
    Ok(())
}

fn extend(socket: &mut Socket, kept: &Network, wanted: &Network) -> Result<()> {
    let links = link::list(socket)?;
    let mut routes: Vec<_> = missing_from(&kept.routes, &wanted.routes).collect();
    // A gateway must be reachable before it is used.
    routes.sort_by_key(|route| has_gateway(route));
    for new in routes {
        match socket.ensure(route::append(new, &links)?) {
            Err(error) if error.raw_os_error() == Some(libc::EACCES) => {}
            result => result
                .with_context(|| format!("add route {}/{}", new.destination, new.prefix_len))?,
        }
    }
    for new in missing_from(&kept.neighbours, &wanted.neighbours) {
        let index = index_of(&new.interface, &links).context("a neighbour has no interface")?;
        socket
            .change(neighbour::add(index, new))
            .with_context(|| format!("add neighbour {}", new.address))?;
    }
    Ok(())
}

fn has_gateway(route: &Route) -> bool {
    route.next_hops.iter().any(|hop| hop.gateway.is_some())
}

fn index_of(name: &str, links: &[Link]) -> Option<u32> {
    links.iter().find(|l| l.name == name).map(|l| l.index)
}

/// The `items` that `set` lacks.
fn missing_from<'a, T: PartialEq>(set: &'a [T], items: &'a [T]) -> impl Iterator<Item = &'a T> {
    items.iter().filter(|item| !set.contains(item))
}
