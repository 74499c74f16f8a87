//! A device's view of its virtqueues: checked chains in, used buffers out.

use std::sync::atomic::{Ordering, fence};

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemory};
use vmm_sys_util::eventfd::EventFd;

use super::Fault;
use super::buffers::Buffers;
use crate::memory::Memory;
use crate::pages::PageSet;

pub const QUEUE_SIZE: u16 = 512;

/// With indirect descriptors a chain may be longer than its queue. This is also
/// as many as readv(2) takes.
const MAX_CHAIN: usize = 1024;
const AVAIL_NO_INTERRUPT: u16 = 1;

/// A queue that the driver has set up, and whose rings lie in guest memory.
pub struct Ring {
    pub queue: Queue,
    /// The used index when we last considered an interrupt.
    announced: u16,
    /// How many more chains this pass may take, so that a busy guest cannot keep
    /// the thread from its other devices, or from ending.
    budget: u16,
}

impl Ring {
    pub fn new(queue: Queue, memory: &Memory) -> Result<Self, Fault> {
        let (available, used, size) = (
            queue.avail_ring(),
            queue.used_ring(),
            u64::from(queue.size()),
        );
        // Where the rings overlap, each answer can be the next request, for ever.
        let apart = || available + 6 + 2 * size <= used || used + 6 + 8 * size <= available;
        if !(queue.is_valid(&**memory) && apart()) {
            return Err(Fault::Layout);
        }
        let announced = queue.next_used();
        Ok(Self {
            queue,
            announced,
            budget: 0,
        })
    }

    fn wants_interrupt(&mut self, memory: &Memory) -> Result<bool, Fault> {
        let (old, new) = (self.announced, self.queue.next_used());
        if old == new {
            return Ok(false);
        }
        self.announced = new;
        // The driver must see the used index before we read its wish.
        fence(Ordering::SeqCst);
        let load = |offset| {
            let address = GuestAddress(self.queue.avail_ring() + offset);
            memory
                .load::<u16>(address, Ordering::Relaxed)
                .map_err(|_| Fault::Layout)
        };
        if !self.queue.event_idx_enabled() {
            return Ok(load(0)? & AVAIL_NO_INTERRUPT == 0);
        }
        let used_event = load(4 + 2 * u64::from(self.queue.size()))?;
        Ok(new.wrapping_sub(used_event).wrapping_sub(1) < new.wrapping_sub(old))
    }
}

/// A request whose descriptors have been read once, and checked.
pub struct Chain<'a> {
    pub head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

/// One pass over a device's queues. A queue that the driver left out is empty.
pub struct Queues<'a> {
    memory: &'a Memory,
    rings: &'a mut [Option<Ring>],
    interrupt: &'a EventFd,
    features: u64,
    unfinished: bool,
    written: Option<&'a mut PageSet>,
}

impl<'a> Queues<'a> {
    pub fn new(
        memory: &'a Memory,
        rings: &'a mut [Option<Ring>],
        interrupt: &'a EventFd,
        features: u64,
    ) -> Self {
        for ring in rings.iter_mut().flatten() {
            ring.budget = QUEUE_SIZE;
        }
        Self {
            memory,
            rings,
            interrupt,
            features,
            unfinished: false,
            written: None,
        }
    }

    /// Has each page that this pass may write added to `written`.
    pub fn note_writes_in(&mut self, written: Option<&'a mut PageSet>) {
        self.written = written;
        if let Some(written) = &mut self.written {
            for Ring { queue, .. } in self.rings.iter().flatten() {
                written.insert_buffer(queue.used_ring(), 6 + 8 * u64::from(queue.size()));
            }
        }
    }

    /// Those that the driver accepted.
    pub fn features(&self) -> u64 {
        self.features
    }

    pub fn size(&self, index: usize) -> usize {
        self.rings[index]
            .as_ref()
            .map_or(0, |ring| ring.queue.size().into())
    }

    /// Whether the pass ran out of budget, so that another must follow.
    pub fn is_unfinished(&self) -> bool {
        self.unfinished
    }

    /// After `None`, the device is called again once there is more.
    pub fn pop(&mut self, index: usize) -> Result<Option<Chain<'a>>, Fault> {
        self.pop_descriptors(index)?
            .map(|descriptors| self.check(descriptors))
            .transpose()
    }

    /// As [`pop`](Self::pop), with the descriptors still in guest memory.
    pub fn pop_descriptors(
        &mut self,
        index: usize,
    ) -> Result<Option<DescriptorChain<Memory>>, Fault> {
        let Some(ring) = &mut self.rings[index] else {
            return Ok(None);
        };
        if ring.budget == 0 {
            self.unfinished = true;
            return Ok(None);
        }
        let next = |queue: &mut Queue| match queue.iter(self.memory.clone()) {
            Ok(mut available) => Ok(available.next()),
            Err(_) => Err(Fault::Overrun),
        };
        let mut chain = next(&mut ring.queue)?;
        // Ask for a kick, then look again: a buffer may have come in between.
        if chain.is_none()
            && ring
                .queue
                .enable_notification(&**self.memory)
                .map_err(|_| Fault::Layout)?
        {
            chain = next(&mut ring.queue)?;
        }
        ring.budget -= u16::from(chain.is_some());
        Ok(chain)
    }

    pub fn check(&mut self, descriptors: DescriptorChain<Memory>) -> Result<Chain<'a>, Fault> {
        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        for descriptor in descriptors.take(MAX_CHAIN) {
            let slice = self
                .memory
                .get_slice(descriptor.addr(), descriptor.len() as usize)
                .map_err(|_| Fault::Address)?;
            if let Some(written) = self.written.as_mut().filter(|_| descriptor.is_write_only()) {
                written.insert_buffer(descriptor.addr().0, descriptor.len().into());
            }
            match descriptor.is_write_only() {
                true => chain.writable.append(slice),
                false if chain.writable.len() == 0 => chain.readable.append(slice),
                false => break,
            }
            if !descriptor.has_next() {
                return Ok(chain);
            }
        }
        Err(Fault::Chain)
    }

    /// Returns the last `count` chains to the queue, unused.
    pub fn put_back(&mut self, index: usize, count: usize) {
        if let Some(Ring { queue, .. }) = &mut self.rings[index] {
            queue.set_next_avail(queue.next_avail().wrapping_sub(count as u16));
        }
    }

    pub fn push(&mut self, index: usize, head: u16, written: usize) -> Result<(), Fault> {
        self.push_all(index, &[(head, written)])
    }

    /// The driver sees all of these chains or none, as it must those of one frame.
    pub fn push_all(&mut self, index: usize, used: &[(u16, usize)]) -> Result<(), Fault> {
        let Some(Ring { queue, .. }) = &mut self.rings[index] else {
            return Ok(());
        };
        let mut next = queue.next_used();
        for &(head, written) in used {
            let place = GuestAddress(queue.used_ring() + 4 + 8 * u64::from(next % queue.size()));
            let element = [u32::from(head), written as u32];
            self.memory
                .write_obj(element, place)
                .map_err(|_| Fault::Layout)?;
            next = next.wrapping_add(1);
        }
        queue.set_next_used(next);
        let place = GuestAddress(queue.used_ring() + 2);
        self.memory
            .store(next, place, Ordering::Release)
            .map_err(|_| Fault::Layout)
    }

    /// Interrupts the guest, if it wants to hear of what has been pushed.
    pub fn announce(&mut self) -> Result<(), Fault> {
        let mut wanted = false;
        for ring in self.rings.iter_mut().flatten() {
            wanted |= ring.wants_interrupt(self.memory)?;
        }
        if wanted {
            let _ = self.interrupt.write(1);
        }
        Ok(())
    }
}
