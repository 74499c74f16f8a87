//! The queue pairs of the network slots, beyond the first of each.
//!
//! Each is a virtio device of its own, so no two share a lock, and X-LibOS joins them into one
//! interface. One thread serves pair N of every slot.

use std::sync::Arc;

use crate::config::NIC_SLOTS;
use crate::error::Error;
use crate::layout::{self, QUEUE_PAIR_STRIDE, VIRTIO_DEVICES};
use crate::virtio::{Interrupt, Net, Transport, Worker};

pub struct QueuePair {
    pub slot: u8,
    /// From 1.
    pub number: u8,
    pub transport: Arc<Transport>,
}

impl QueuePair {
    /// Makes the pair with this number for each slot.
    pub fn for_each_slot(
        number: u8,
        worker: &mut Worker,
        interrupt: impl Fn(u32) -> Interrupt,
    ) -> Result<Vec<Self>, Error> {
        // The I/O APIC has no pin to spare, and the later slots are seldom in use.
        let irq = layout::virtio_irq(number.into());
        let pair = |slot| {
            let transport = worker.add(interrupt(irq), |watcher| Ok(Net::further_pair(watcher)))?;
            Ok(Self {
                slot,
                number,
                transport,
            })
        };
        (0..NIC_SLOTS).map(pair).collect()
    }

    /// Of its registers.
    pub fn address(&self) -> u64 {
        layout::virtio_address(self.slot.into()) + u64::from(self.number) * QUEUE_PAIR_STRIDE
    }

    /// In a snapshot.
    pub fn name(&self) -> String {
        format!("{}.{}", VIRTIO_DEVICES[usize::from(self.slot)], self.number)
    }
}
