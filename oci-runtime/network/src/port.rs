//! One interface of the namespace, joined to a device of the VM.

use std::io;
use std::os::fd::OwnedFd;

use runxc_netlink::Socket;
use runxc_netlink::link::{self, Link};
use runxc_protocol::{Interface, Neighbour, Route};

use crate::local::Access;
use crate::local6::{LOOPBACK_INDEX, Loopback};
use crate::tc::{self, Action, Filters};
use crate::{Doing, Error, Options, Vm, filters, tap};

const MAX_TAP_MTU: u32 = 65521;

pub struct Port {
    pub slot: u8,
    /// The index of the interface.
    index: u32,
    tap: Link,
    inbound: Filters,
    outbound: Filters,
    access: Option<Access>,
    loopback: Vec<Loopback>,
    has_loopback: bool,
}

fn filter_failure(name: &str) -> String {
    format!(
        "filter the frames of {name} (the host needs sch_ingress, cls_u32, act_mirred and act_gact)"
    )
}

/// Leaves the slot empty if it fails.
fn plug(vm: &dyn Vm, tap: OwnedFd, queues: Vec<OwnedFd>, mac: [u8; 6]) -> io::Result<u8> {
    let slot = vm.plug(tap, mac)?;
    let plugged = (queues.into_iter()).try_for_each(|queue| vm.plug_queue(slot, queue));
    plugged.map(|()| slot).inspect_err(|_| _ = vm.unplug(slot))
}

impl Port {
    /// No frame passes until [`update`](Self::update).
    pub fn open(
        socket: &mut Socket,
        taps: &tap::Factory,
        vm: &dyn Vm,
        link: &Link,
    ) -> Result<Self, Error> {
        let pairs = vm.queue_pairs().doing("ask the VM for its queues")?;
        let created = taps.create_with_queues(pairs);
        let (fd, name, queues) = created.doing("make a tap with /dev/net/tun")?;
        let links = link::list(socket).doing("list interfaces")?;
        let tap = links.into_iter().find(|link| link.name == name);
        let tap = tap.ok_or(io::ErrorKind::NotFound).doing("find a new tap")?;
        // It would make the namespace talk to the guest. It fails on a host without IPv6.
        let _ = socket.change(link::no_link_local(tap.index));
        // A tap has a queue of its own.
        let _ = socket.change(tc::no_queue(tap.index));
        let inbound = Filters::new(socket, link.index).doing(filter_failure(&link.name))?;
        let outbound = Filters::new(socket, tap.index).doing(filter_failure(&link.name))?;
        let slot = plug(vm, fd, queues, link.mac.unwrap_or_default());
        Ok(Self {
            slot: slot.doing(format!("give {} to the VM", link.name))?,
            index: link.index,
            tap,
            inbound,
            outbound,
            access: None,
            loopback: Vec::new(),
            has_loopback: false,
        })
    }

    /// Call it before [`update`](Self::update). Returns the guest's ways back.
    pub fn lead_loopback_here(
        &mut self,
        socket: &mut Socket,
        wanted: Vec<Loopback>,
        name: &str,
    ) -> Vec<(Route, Neighbour)> {
        if self.loopback != wanted {
            let rules = wanted.iter().map(|it| it.rule_of_loopback(self.tap.index));
            let set = Filters::new(socket, LOOPBACK_INDEX)
                .and_then(|mut lo| lo.set(socket, rules.collect()));
            // A host without act_pedit does without. Trying again would be a change, and bring another try.
            (self.loopback, self.has_loopback) = (wanted, set.is_ok());
        }
        let way_back = |it: &Loopback| Some(it.for_guest(name, self.tap.mac?));
        self.working_loopback().filter_map(way_back).collect()
    }

    fn working_loopback(&self) -> impl Iterator<Item = &Loopback> {
        self.loopback.iter().filter(|_| self.has_loopback)
    }

    pub fn update(
        &mut self,
        socket: &mut Socket,
        interface: &Interface,
        access: Option<Access>,
        options: Options,
        has_resolver: bool,
    ) -> Result<(), Error> {
        let name = &interface.name;
        let mut rules = access.as_ref().map(Access::rules).unwrap_or_default();
        rules.extend(self.working_loopback().map(Loopback::rule_of_tap));
        rules.extend(match options.allow_spoofing {
            true => filters::outbound(self.index),
            false => filters::guarded_outbound(Action::Redirect(self.index), interface),
        });
        self.outbound
            .set(socket, rules)
            .doing(filter_failure(name))?;

        let mtu = interface.mtu.min(MAX_TAP_MTU);
        if !self.tap.up || self.tap.mtu != mtu {
            let change = link::set_up(self.tap.index, true).u32(libc::IFLA_MTU, mtu);
            socket
                .change(change)
                .doing(format!("set up the tap of {name}"))?;
            (self.tap.up, self.tap.mtu) = (true, mtu);
        }
        let rules = filters::inbound(self.tap.index, has_resolver);
        self.inbound
            .set(socket, rules)
            .doing(filter_failure(name))?;

        if access != self.access {
            if let Some(old) = self.access.take() {
                old.close(socket, &self.tap);
            }
            if let Some(new) = &access {
                new.open(socket, &self.tap)
                    .doing(format!("route local clients to {name}"))?;
            }
            self.access = access;
        }
        Ok(())
    }
}
