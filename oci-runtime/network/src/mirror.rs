//! Keeps the guest's network equal to the namespace's.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use runxc_netlink::{Changes, Socket};
use runxc_protocol::Error::Failed;
use runxc_protocol::{Network, Request, call};

use crate::local::Access;
use crate::local6::Loopback;
use crate::port::Port;
use crate::resolver::Resolver;
use crate::snapshot::{self, Snapshot};
use crate::{Doing, Error, Options, Vm, tap, tc};

/// How long the VM of a restarted container may take to let go of its taps.
const HAND_OVER: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 3;

/// Its descriptor is readable when [`sync`](Self::sync) may have work to do.
pub struct Mirror {
    pub(super) options: Options,
    socket: Socket,
    changes: Changes,
    taps: tap::Factory,
    resolver: Resolver,
    /// Whether the namespace belongs to a user namespace, as a rootless engine's does.
    is_rootless: bool,
    /// By the index of the interface.
    ports: BTreeMap<u32, Port>,
    /// Why an interface has no port. Trying again at each change would itself be a change.
    refused: BTreeMap<u32, String>,
    /// What the guest has, or `None` after a failure.
    sent: Option<Network>,
    /// What the last sync had beside the namespace, if it succeeded: the options, and whether there
    /// was a resolver.
    synced_with: Option<(Options, bool)>,
}

impl Mirror {
    /// Call it in the container's network namespace, with the host's /dev/net and /proc in view.
    /// Later calls need that namespace and `CAP_NET_ADMIN`, and no path.
    pub fn open(options: Options) -> Result<Self, Error> {
        let uid_map = std::fs::read_to_string("/proc/thread-self/uid_map").unwrap_or_default();
        Ok(Self {
            options,
            socket: Socket::open().doing("open a netlink socket")?,
            changes: Changes::watch().doing("watch the network namespace")?,
            taps: tap::Factory::open(),
            resolver: Resolver::open(),
            is_rootless: !uid_map.is_empty() && !uid_map.contains(&u32::MAX.to_string()),
            ports: BTreeMap::new(),
            refused: BTreeMap::new(),
            sent: (!options.is_arriving).then(Network::default),
            synced_with: None,
        })
    }

    /// Brings the taps and the guest up to date. The guest is not asked if nothing has changed.
    pub fn sync(&mut self, vm: &Arc<dyn Vm>) -> Result<(), Error> {
        let inputs = (self.options, self.resolver.is_present());
        if self.synced_with.take() != Some(inputs) || self.changes.take() {
            self.sync_anew(vm, inputs.1)?;
        }
        self.synced_with = Some(inputs);
        Ok(())
    }

    fn sync_anew(&mut self, vm: &Arc<dyn Vm>, has_resolver: bool) -> Result<(), Error> {
        // An engine that is halfway through a change can make a step fail.
        for _ in 1..ATTEMPTS {
            match self.try_sync(vm, has_resolver) {
                Err(Error::Host { .. } | Error::Guest(Failed(_))) if self.changes.take() => {}
                result => return result,
            }
        }
        self.try_sync(vm, has_resolver)
    }

    fn try_sync(&mut self, vm: &Arc<dyn Vm>, has_resolver: bool) -> Result<(), Error> {
        let snapshot = self.read()?;
        let gone = self
            .ports
            .extract_if(.., |index, _| !snapshot.links.contains_key(index));
        let gone: Vec<_> = gone.collect();
        // Their slots may be needed again, and the guest must let go first.
        if !gone.is_empty() {
            let network = self.update_ports(&snapshot, has_resolver)?;
            let told = self.tell(&**vm, network);
            for (index, port) in gone {
                // The interface has usually gone, and its filters with it.
                let _ = tc::remove_all(&mut self.socket, index);
                vm.unplug(port.slot)
                    .doing("take an interface from the VM")?;
            }
            self.refused.clear();
            told?;
        }
        self.refused
            .retain(|index, _| snapshot.links.contains_key(index));
        for (&index, (link, _)) in &snapshot.links {
            // Engines rename an interface before they bring it up, and idle ones need no slot.
            if link.up && !self.ports.contains_key(&index) && !self.refused.contains_key(&index) {
                match Port::open(&mut self.socket, &self.taps, &**vm, link) {
                    Ok(port) => drop(self.ports.insert(index, port)),
                    Err(error) => drop(self.refused.insert(index, error.to_string())),
                }
            }
        }
        let network = self.update_ports(&snapshot, has_resolver)?;
        self.tell(&**vm, network)?;
        if has_resolver && !self.options.is_arriving {
            self.resolver.relay(&**vm)?;
        }
        let refused = self.refused.values().next().cloned().map(Error::Interface);
        let unsupported = snapshot.unsupported.map(Error::NotEthernet);
        refused.or(unsupported).map_or(Ok(()), Err)
    }

    fn read(&mut self) -> Result<Snapshot, Error> {
        let start = Instant::now();
        loop {
            self.changes.take();
            let snapshot = Snapshot::read(&mut self.socket)?;
            let is_first = self.ports.is_empty()
                && (self.options.is_arriving || self.sent == Some(Network::default()));
            if !is_first || snapshot.tap_count == 0 {
                return Ok(snapshot);
            }
            if start.elapsed() > HAND_OVER {
                return Err(Error::InUse);
            }
            std::thread::sleep(HAND_OVER / 100);
        }
    }

    /// Returns the network of the interfaces that have a port.
    fn update_ports(&mut self, snapshot: &Snapshot, has_resolver: bool) -> Result<Network, Error> {
        let mut network = Network::default();
        // Docker's resolver needs the namespace to keep its addresses to itself.
        let wants_access = self.is_rootless && !has_resolver;
        for (index, port) in &mut self.ports {
            let (link, addresses) = &snapshot.links[index];
            let interface = snapshot::interface(link, addresses, port.slot);
            let is_first = network.routes.is_empty();
            let access = Access::new(&interface, is_first).filter(|_| wants_access);
            network
                .routes
                .extend(access.iter().flat_map(|a| a.guest_routes(&link.name)));
            let mut loopback = Loopback::all(&interface);
            loopback.retain(|_| wants_access && network.interfaces.is_empty());
            for (route, neighbour) in
                port.lead_loopback_here(&mut self.socket, loopback, &link.name)
            {
                network.routes.push(route);
                network.neighbours.push(neighbour);
            }
            port.update(
                &mut self.socket,
                &interface,
                access,
                self.options,
                has_resolver,
            )?;
            network.interfaces.push(interface);
        }
        let known = |name: &str| name == "lo" || network.interfaces.iter().any(|i| i.name == name);
        let routes = snapshot.routes.iter().cloned();
        let routes = routes.filter(|route| route.next_hops.iter().all(|hop| known(&hop.interface)));
        network.routes.extend(routes);
        let neighbours = snapshot.neighbours.iter().filter(|n| known(&n.interface));
        network.neighbours.extend(neighbours.cloned());
        Ok(network)
    }

    fn tell(&mut self, vm: &dyn Vm, network: Network) -> Result<(), Error> {
        if self.options.is_arriving {
            return Ok(());
        }
        if self.sent.take().as_ref() != Some(&network) {
            let mut connection = vm.connect().doing("reach the guest")?;
            call(&mut connection, &Request::SetNetwork(network.clone()))?;
        }
        self.sent = Some(network);
        Ok(())
    }
}

impl AsFd for Mirror {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        for &index in self.ports.keys() {
            // `delete` does it again, and reports a failure.
            let _ = tc::remove_all(&mut self.socket, index);
        }
    }
}
