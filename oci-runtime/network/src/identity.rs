//! The addresses and routes that move with a container, from one namespace to another.
//!
//! A namespace answers for its addresses whenever no VM's filters take its frames, and would reset
//! the guest's connections. So they come after those filters, and go before them.

use std::fs::File;
use std::io;

use runxc_netlink::{Socket, address, link, neighbour, route};
use runxc_protocol::{Address, Network};

use crate::snapshot::{self, Snapshot};
use crate::{Doing, Error, inside};

/// Each with the name of its interface.
pub type Addresses = Vec<(String, Address)>;

/// Without the link-local addresses, which each interface has of its own.
pub fn read(namespace: &File) -> Result<Network, Error> {
    let snapshot = inside(namespace, || Ok(Snapshot::read(&mut Socket::open()?)));
    let snapshot = snapshot.doing("read the network namespace")??;
    let mut network = Network::default();
    for (link, mut addresses) in snapshot.links.into_values().filter(|(link, _)| link.up) {
        addresses.retain(|address| address.local.is_ipv4() || address.scope != libc::RT_SCOPE_LINK);
        let interface = snapshot::interface(&link, &addresses, 0);
        network.interfaces.push(interface);
    }
    (network.routes, network.neighbours) = (snapshot.routes, snapshot.neighbours);
    Ok(network)
}

pub fn addresses_of(network: &Network) -> Addresses {
    let interfaces = network.interfaces.iter();
    interfaces
        .flat_map(|i| i.addresses.iter().map(|a| (i.name.clone(), a.clone())))
        .collect()
}

/// The addresses that [`adopt`] would add. Fails if one of the interfaces is not there.
pub fn lacking(namespace: &File, network: &Network) -> Result<Addresses, Error> {
    let own = read(namespace)?;
    for wanted in &network.interfaces {
        if !own.interfaces.iter().any(|i| i.name == wanted.name) {
            return Err(Error::Interface(format!(
                "the container has the interface {}, and this network namespace has none of that name that is up",
                wanted.name
            )));
        }
    }
    let (mut all, present) = (addresses_of(network), addresses_of(&own));
    all.retain(|(name, new)| {
        !present
            .iter()
            .any(|(n, old)| (n, old.local) == (name, new.local))
    });
    Ok(all)
}

pub fn adopt(namespace: &File, network: &Network) -> Result<(), Error> {
    let adopt = || {
        let mut socket = Socket::open()?;
        let links = link::list(&mut socket)?;
        let index_of = |name: &str| {
            let found = links.iter().find(|link| link.name == name);
            found.map(|link| link.index).ok_or(io::ErrorKind::NotFound)
        };
        for (name, new) in addresses_of(network) {
            socket.ensure(address::add(index_of(&name)?, &new))?;
        }
        let mut routes: Vec<_> = network.routes.iter().collect();
        // A gateway must be reachable before it is used.
        routes.sort_by_key(|route| route.next_hops.iter().any(|hop| hop.gateway.is_some()));
        for new in routes {
            socket.ensure(route::append(new, &links)?)?;
        }
        for new in &network.neighbours {
            socket.change(neighbour::add(index_of(&new.interface)?, new))?;
        }
        Ok(())
    };
    inside(namespace, adopt).doing("give the network namespace the container's addresses")
}

/// The routes go with them. Those that have gone already are no error.
pub(crate) fn withdraw(
    socket: &mut Socket,
    links: &[link::Link],
    addresses: &Addresses,
) -> io::Result<()> {
    for (name, old) in addresses {
        if let Some(link) = links.iter().find(|link| link.name == *name) {
            socket.remove(address::delete(link.index, old))?;
        }
    }
    Ok(())
}
