//! A running VM's network slots.

use std::fs::File;
use std::thread;
use std::time::{Duration, Instant};

use crate::config::{NIC_SLOTS, Nic};
use crate::doorbells;
use crate::error::Error;
use crate::layout::virtio_address;
use crate::queue_pairs::QueuePair;
use crate::virtio::{NET_TX, Net, Transport};
use crate::vm::Vm;

/// Frames wait for the writes before them, and a file system can stop answering.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);

impl Vm {
    /// Fills an empty slot. The guest then binds its virtio-mmio driver to it.
    pub fn attach_nic(&self, slot: u8, nic: Nic) -> Result<(), Error> {
        let device = self.slot(slot)?;
        doorbells::wire(&self.0.kvm, virtio_address(slot.into()), device)?;
        device.with(|net: &mut Net| net.attach(nic))
    }

    /// How many each network interface can have. See [`Machine::with_queue_pairs`](crate::Machine::with_queue_pairs).
    pub fn queue_pairs(&self) -> u8 {
        1 + self.further_pairs(0).count() as u8
    }

    /// Gives an interface its next queue pair, before the guest binds its driver. It takes a
    /// further descriptor of the slot's tap, which must have `IFF_MULTI_QUEUE`.
    pub fn attach_tap_queue(&self, slot: u8, tap: File) -> Result<(), Error> {
        self.slot(slot)?.with(|first: &mut Net| {
            let empty = || Error::Config("the network slot is empty".into());
            let (mac, count) = first.interface().ok_or_else(empty)?;
            let next = self.further_pairs(slot).nth(usize::from(*count) - 1);
            let full = || Error::Config(format!("this VM has room for {count} of a tap's queues"));
            let next = next.ok_or_else(full)?;
            doorbells::wire(&self.0.kvm, next.address(), &next.transport)?;
            (next.transport).with(|net: &mut Net| net.attach(Nic { tap, mac }))?;
            *count += 1;
            Ok(())
        })
    }

    /// Closes the slot's tap. The guest should have unbound its driver.
    pub fn detach_nic(&self, slot: u8) -> Result<(), Error> {
        (self.further_pairs(slot)).for_each(|pair| pair.transport.close());
        self.slot(slot)?.with(Net::detach)
    }

    /// Waits until the taps have the frames that the guest has sent so far, or for seconds. Other
    /// threads carry those, so the news that it has finished can overtake them.
    pub fn flush_frames(&self) {
        let start = Instant::now();
        let first = self.0.bus.virtio.iter().take(NIC_SLOTS.into());
        let further = self.0.bus.queue_pairs.iter().map(|pair| &pair.transport);
        for pair in first.chain(further) {
            let Some(sent) = pair.backlog(NET_TX) else {
                continue;
            };
            let waits = || pair.backlog(NET_TX).is_some_and(|now| sent.remains_in(now));
            while waits() && start.elapsed() < FLUSH_LIMIT {
                thread::park_timeout(Duration::from_micros(200));
            }
        }
    }

    fn further_pairs(&self, slot: u8) -> impl Iterator<Item = &QueuePair> {
        (self.0.bus.queue_pairs.iter()).filter(move |pair| pair.slot == slot)
    }

    fn slot(&self, slot: u8) -> Result<&Transport, Error> {
        if slot >= NIC_SLOTS {
            return Err(Error::Config(format!(
                "a VM has at most {NIC_SLOTS} network interfaces"
            )));
        }
        Ok(&self.0.bus.virtio[usize::from(slot)])
    }
}
