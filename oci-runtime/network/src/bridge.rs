//! Joins VMs that have no engine to a bridge of the host, each with addresses of its own.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, PoisonError};

use runxc_netlink::link::{self, Link};
use runxc_netlink::{Socket, address, route};
use runxc_protocol::{Address, Interface, Network};

use crate::tc::{Action, Filters};
use crate::{Doing, Error, Vm, filters, tap};

const INTERFACE: &str = "eth0";
const MAX_ADDRESSES: usize = 1 << 16;

/// A bridge that the administrator has made, and the addresses that may be given out on it.
pub struct Bridge {
    link: Link,
    gateway: Ipv4Addr,
    prefix_len: u8,
    taps: tap::Factory,
    free: Mutex<VecDeque<Ipv4Addr>>,
}

/// One of its addresses, free again when dropped.
pub struct Lease {
    bridge: Arc<Bridge>,
    address: Ipv4Addr,
}

impl Bridge {
    /// The bridge's own address in the subnet of `addresses` becomes the gateway.
    pub fn open(name: &str, addresses: RangeInclusive<Ipv4Addr>) -> runxc_error::Result<Arc<Self>> {
        let read = || {
            let mut socket = Socket::open()?;
            std::io::Result::Ok((link::list(&mut socket)?, address::list(&mut socket)?))
        };
        let (links, own) = read()
            .doing("list interfaces")
            .map_err(runxc_error::Error::flatten)?;
        let invalid = |problem| runxc_error::Error::invalid(format!("bridge {name:?}"), problem);
        let link = links.into_iter().find(|link| link.name == name);
        let link = link.ok_or_else(|| invalid("there is no such interface"))?;
        let around = |(index, own): &(u32, Address)| {
            let IpAddr::V4(gateway) = own.local else {
                return None;
            };
            let subnet = |ip: &Ipv4Addr| ip.to_bits().unbounded_shr(32 - u32::from(own.prefix_len));
            let holds = [addresses.start(), addresses.end()].map(subnet) == [subnet(&gateway); 2];
            (*index == link.index && holds).then_some((gateway, own.prefix_len))
        };
        let (gateway, prefix_len) = own.iter().find_map(around).ok_or_else(|| {
            invalid("it has no address in a subnet that holds all of those to be given out")
        })?;
        let free = addresses.filter(|&address| address != gateway);
        Ok(Arc::new(Self {
            link,
            gateway,
            prefix_len,
            taps: tap::Factory::open(),
            free: Mutex::new(free.take(MAX_ADDRESSES).collect()),
        }))
    }

    pub fn lease(self: &Arc<Self>) -> Result<Lease, Error> {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let exhausted =
            || Error::Interface(format!("all addresses on {} are in use", self.link.name));
        Ok(Lease {
            address: free.pop_front().ok_or_else(exhausted)?,
            bridge: self.clone(),
        })
    }
}

impl Lease {
    /// Gives the VM a tap on the bridge, which goes when the VM does. Returns the guest's network.
    pub fn connect(&self, vm: &dyn Vm) -> Result<Network, Error> {
        let bridge = &self.bridge;
        // It follows from the address, so that no neighbour's cache is ever wrong.
        let [a, b, c, d] = self.address.octets();
        let mac = [0x02, 0x78, a, b, c, d];
        let (fd, name) = bridge.taps.create().doing("make a tap with /dev/net/tun")?;
        let mut interface = Interface {
            name: INTERFACE.into(),
            slot: 0,
            mac,
            mtu: bridge.link.mtu,
            up: true,
            addresses: vec![address::ipv4(self.address, bridge.prefix_len)],
        };
        let join = || {
            let mut socket = Socket::open()?;
            let index = rustix::net::netdevice::name_to_index(&socket, &name)?;
            // It fails on a host without IPv6.
            let _ = socket.change(link::no_link_local(index));
            let rules = filters::guarded_outbound(Action::Keep, &interface);
            Filters::new(&mut socket, index)?.set(&mut socket, rules)?;
            let change = link::set_up(index, true).u32(libc::IFLA_MTU, interface.mtu);
            socket.change(change.u32(libc::IFLA_MASTER, bridge.link.index))
        };
        join().doing(format!("add a tap to {}", bridge.link.name))?;
        interface.slot = vm.plug(fd, mac).doing("give a tap to the VM")?;
        Ok(Network {
            interfaces: vec![interface],
            routes: vec![route::default_via(bridge.gateway, INTERFACE)],
            neighbours: Vec::new(),
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let free = self.bridge.free.lock();
        free.unwrap_or_else(PoisonError::into_inner)
            .push_back(self.address);
    }
}
