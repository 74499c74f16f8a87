//! Lets programs in the engine's namespace reach the guest over IPv4.
//!
//! Rootless podman publishes a port by connecting, from inside the namespace, to the container's
//! address or to 127.0.0.1. The kernel would answer both itself. Routes through the tap override
//! that, and go when the tap does. The guest sees such clients at link-local addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use runxc_netlink::link::{self, Link};
use runxc_netlink::{Socket, address, route};
use runxc_protocol::{Address, Interface, NextHop, Route};

use crate::filters::{ARP_TARGET_IP, IPV4_DESTINATION};
use crate::tc::{Action, Class, Rule};

const ACCEPT_LOCAL: u16 = 23;
const ROUTE_LOCALNET: u16 = 26;
const LOCALHOST: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// The way into the guest through one tap.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    /// The source of connections to `targets`.
    client: Ipv4Addr,
    /// The source of connections to 127.0.0.1, which go to the first target. Only one tap has it.
    loopback_client: Option<Ipv4Addr>,
    targets: Vec<Ipv4Addr>,
}

impl Access {
    /// `None` if the interface has no use for it.
    pub fn new(interface: &Interface, with_loopback: bool) -> Option<Self> {
        let v4 = |address: &Address| match address.local {
            IpAddr::V4(address) => Some(address),
            IpAddr::V6(_) => None,
        };
        let targets: Vec<_> = interface.addresses.iter().filter_map(v4).collect();
        (interface.up && !targets.is_empty()).then(|| Self {
            client: Ipv4Addr::new(169, 254, 88, interface.slot + 1),
            loopback_client: with_loopback.then_some(Ipv4Addr::new(169, 254, 88, 127)),
            targets,
        })
    }

    fn clients(&self) -> impl Iterator<Item = Ipv4Addr> {
        [self.client].into_iter().chain(self.loopback_client)
    }

    /// They go before the tap's other rules.
    pub fn rules(&self) -> Vec<Rule> {
        let to = |class, action, client: Ipv4Addr| {
            let offset = if class == Class::Arp {
                ARP_TARGET_IP
            } else {
                IPV4_DESTINATION
            };
            Rule::new(class, action).at(offset, &client.octets())
        };
        let mut rules = vec![to(Class::Ipv4, Action::Keep, self.client)];
        rules.extend(
            self.clients()
                .map(|client| to(Class::Arp, Action::Keep, client)),
        );
        if let Some(client) = self.loopback_client {
            let target = self.targets[0];
            rules.push(to(
                Class::Ipv4,
                Action::MapSource(target, LOCALHOST),
                client,
            ));
            rules.push(Rule::new(
                Class::SentIpv4,
                Action::MapDestination(LOCALHOST, target),
            ));
        }
        rules
    }

    /// The guest's way back.
    pub fn guest_routes(&self, interface: &str) -> Vec<Route> {
        self.clients()
            .map(|client| host_route(client, interface, None, None))
            .collect()
    }

    pub fn open(&self, socket: &mut Socket, tap: &Link) -> io::Result<()> {
        socket.change(link::enable_ipv4_settings(
            tap.index,
            &[ACCEPT_LOCAL, ROUTE_LOCALNET],
        ))?;
        for client in self.clients() {
            socket.ensure(address::add(tap.index, &tap_address(client)))?;
        }
        let direct = |&target| host_route(target, &tap.name, None, Some(self.client));
        let mut routes: Vec<_> = self.targets.iter().map(direct).collect();
        if self.loopback_client.is_some() {
            let gateway = Some(self.targets[0]);
            routes.push(host_route(
                LOCALHOST,
                &tap.name,
                gateway,
                self.loopback_client,
            ));
        }
        for route in routes {
            socket.ensure(route::prepend(&route, std::slice::from_ref(tap))?)?;
        }
        Ok(())
    }

    /// The routes go with their source addresses.
    pub fn close(&self, socket: &mut Socket, tap: &Link) {
        for client in self.clients() {
            // At the latest they go with the tap.
            let _ = socket.change(address::delete(tap.index, &tap_address(client)));
        }
    }
}

fn tap_address(local: Ipv4Addr) -> Address {
    Address {
        local: local.into(),
        prefix_len: 32,
        peer: None,
        broadcast: None,
        scope: libc::RT_SCOPE_LINK,
        prefix_route: false,
    }
}

/// In the local table, which is searched first and which `ip route` does not show.
fn host_route(
    to: Ipv4Addr,
    interface: &str,
    via: Option<Ipv4Addr>,
    from: Option<Ipv4Addr>,
) -> Route {
    Route {
        destination: to.into(),
        prefix_len: 32,
        next_hops: vec![NextHop {
            interface: interface.into(),
            gateway: via.map(Into::into),
            on_link: false,
            hops: 0,
        }],
        preferred_source: from.map(Into::into),
        metric: None,
        table: libc::RT_TABLE_LOCAL.into(),
        scope: via.map_or(libc::RT_SCOPE_LINK, |_| libc::RT_SCOPE_UNIVERSE),
        kind: libc::RTN_UNICAST,
        protocol: libc::RTPROT_STATIC,
        metrics: Vec::new(),
    }
}
