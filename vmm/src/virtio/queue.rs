//! A device's view of its virtqueues: checked chains in, used buffers out.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering, fence};

use virtio_bindings::virtio_ring::{VIRTIO_RING_F_INDIRECT_DESC, VRING_AVAIL_F_NO_INTERRUPT};
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{VolatileMemory, VolatileSlice};
use vmm_sys_util::eventfd::EventFd;

use super::chain::{Chain, Table};
use super::{Coherence, Fault, Interrupt};
use crate::memory::{self, Memory};
use crate::pages::PageSet;

pub const QUEUE_SIZE: u16 = 512;
/// A feature. Chains may use such descriptors whether or not it is offered.
pub const INDIRECT_DESCRIPTORS: u64 = 1 << VIRTIO_RING_F_INDIRECT_DESC;

const AVAIL_NO_INTERRUPT: u16 = VRING_AVAIL_F_NO_INTERRUPT as u16;
// Offsets in either ring.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;

/// A queue that the driver has set up, and whose rings lie in guest memory.
pub struct Ring {
    pub queue: Queue,
    /// The used index that the driver can see.
    announced: u16,
    /// How many more chains this pass may take, so that a busy guest cannot keep
    /// the thread from its other devices, or from ending.
    budget: u16,
    /// So many chains may leave the VM once the queue of writes has been applied so far.
    held: Option<(u16, u64)>,
}

/// Indices of an available ring, which wrap around.
#[derive(Clone, Copy)]
pub struct Backlog {
    start: u16,
    end: u16,
}

impl Backlog {
    /// Whether some of these chains still wait in a later one.
    pub fn remains_in(self, later: Self) -> bool {
        later.start.wrapping_sub(self.start) < self.end.wrapping_sub(self.start)
    }
}

impl Ring {
    pub fn new(queue: Queue, memory: &Memory) -> Result<Self, Fault> {
        let (available, used) = (queue.avail_ring(), queue.used_ring());
        // Where the rings overlap, each answer can be the next request, for ever.
        let apart =
            || available + available_len(&queue) <= used || used + used_len(&queue) <= available;
        if !(queue.is_valid(&**memory) && apart()) {
            return Err(Fault::Layout);
        }
        let announced = queue.next_used();
        Ok(Self {
            queue,
            announced,
            budget: 0,
            held: None,
        })
    }

    fn available<'a>(&self, memory: &'a Memory) -> Result<VolatileSlice<'a>, Fault> {
        area(memory, self.queue.avail_ring(), available_len(&self.queue))
    }

    fn size(&self) -> usize {
        self.queue.size().into()
    }

    /// Whether a chain waits. If none does, the driver will kick.
    fn has_more(&mut self, memory: &Memory, available: &VolatileSlice) -> Result<bool, Fault> {
        let next = self.queue.next_avail();
        let waiting = || load(available, INDEX).map(|index| index.wrapping_sub(next));
        let mut count = waiting()?;
        if count == 0 {
            // Ask for a kick, then look again: a buffer may have come in between.
            let asked = self.queue.enable_notification(&**memory);
            if asked.map_err(|_| Fault::Layout)? {
                count = waiting()?;
            }
        }
        if count > self.queue.size() {
            return Err(Fault::Overrun);
        }
        Ok(count > 0)
    }

    pub fn backlog(&self, memory: &Memory) -> Option<Backlog> {
        let end = load(&self.available(memory).ok()?, INDEX).ok()?;
        let start = self.queue.next_avail();
        (start != end).then_some(Backlog { start, end })
    }

    /// Whether the driver has said that it has seen every used buffer.
    pub fn has_no_news(&self, memory: &Memory) -> bool {
        let used_event = |available| load(&available, ENTRIES + 2 * self.size());
        let awaited = self.available(memory).and_then(used_event);
        self.queue.event_idx_enabled() && awaited.is_ok_and(|it| it == self.queue.next_used())
    }

    /// Shows the driver what has been pushed, and says whether it wants an interrupt for that.
    fn publish(&mut self, memory: &Memory) -> Result<bool, Fault> {
        let (old, new) = (self.announced, self.queue.next_used());
        if old == new {
            return Ok(false);
        }
        self.announced = new;
        let used = area(memory, self.queue.used_ring(), used_len(&self.queue))?;
        word(&used, INDEX)?.store(new, Ordering::Release);
        // The driver must see the used index before we read its wish.
        fence(Ordering::SeqCst);
        let available = self.available(memory)?;
        if !self.queue.event_idx_enabled() {
            return Ok(load(&available, FLAGS)? & AVAIL_NO_INTERRUPT == 0);
        }
        let used_event = load(&available, ENTRIES + 2 * self.size())?;
        Ok(new.wrapping_sub(used_event).wrapping_sub(1) < new.wrapping_sub(old))
    }
}

fn available_len(queue: &Queue) -> u64 {
    6 + 2 * u64::from(queue.size())
}

fn used_len(queue: &Queue) -> u64 {
    6 + 8 * u64::from(queue.size())
}

fn area(memory: &Memory, address: u64, len: u64) -> Result<VolatileSlice<'_>, Fault> {
    memory::slice(memory, address, len as usize).ok_or(Fault::Layout)
}

fn word<'a>(ring: &'a VolatileSlice, offset: usize) -> Result<&'a AtomicU16, Fault> {
    ring.get_atomic_ref(offset).map_err(|_| Fault::Layout)
}

fn load(ring: &VolatileSlice, offset: usize) -> Result<u16, Fault> {
    Ok(word(ring, offset)?.load(Ordering::Acquire))
}

/// One pass over a device's queues. A queue that the driver left out is empty.
pub struct Queues<'a> {
    memory: &'a Memory,
    rings: &'a mut [Option<Ring>],
    interrupt: &'a Interrupt,
    features: u64,
    unfinished: bool,
    written: Option<&'a mut PageSet>,
    /// With the device's kick.
    coherence: Option<(&'a Coherence, &'a Arc<EventFd>)>,
    /// Something has been pushed that may tell the guest of a change to a file.
    has_input: bool,
}

impl<'a> Queues<'a> {
    pub fn new(
        memory: &'a Memory,
        rings: &'a mut [Option<Ring>],
        interrupt: &'a Interrupt,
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
            coherence: None,
            has_input: false,
        }
    }

    /// Keeps what enters and leaves the VM in step with its files.
    pub fn follow(&mut self, coherence: Option<&'a Coherence>, kick: &'a Arc<EventFd>) {
        self.coherence = coherence.map(|coherence| (coherence, kick));
    }

    /// Has each page that this pass may write added to `written`.
    pub fn note_writes_in(&mut self, written: Option<&'a mut PageSet>) {
        self.written = written;
        if let Some(written) = &mut self.written {
            for Ring { queue, .. } in self.rings.iter().flatten() {
                written.insert_buffer(queue.used_ring(), used_len(queue));
            }
        }
    }

    /// Those that the driver accepted.
    pub fn features(&self) -> u64 {
        self.features
    }

    pub fn size(&self, index: usize) -> usize {
        self.rings[index].as_ref().map_or(0, Ring::size)
    }

    /// How many chains this pass has taken.
    pub fn taken(&self) -> usize {
        let rings = self.rings.iter().flatten();
        rings
            .map(|ring| usize::from(QUEUE_SIZE - ring.budget))
            .sum()
    }

    /// Whether the pass ran out of budget, so that another must follow.
    pub fn is_unfinished(&self) -> bool {
        self.unfinished
    }

    /// After `None`, the device is called again once there is more.
    #[inline(always)]
    pub fn pop(&mut self, index: usize) -> Result<Option<Chain<'a>>, Fault> {
        let Some((ring, available)) = self.with_more(index)? else {
            return Ok(None);
        };
        let next = ring.queue.next_avail();
        let head = load(&available, ENTRIES + 2 * (usize::from(next) % ring.size()))?;
        ring.queue.set_next_avail(next.wrapping_add(1));
        self.check(index, head).map(Some)
    }

    /// As [`pop`](Self::pop), for what leaves the VM. It waits for the writes queued before it.
    #[inline(always)]
    pub fn pop_output(&mut self, index: usize) -> Result<Option<Chain<'a>>, Fault> {
        let chain = self.pop(index)?;
        if chain.is_some() && !self.may_leave(index)? {
            self.put_back(index, 1);
            return Ok(None);
        }
        Ok(chain)
    }

    fn may_leave(&mut self, index: usize) -> Result<bool, Fault> {
        let (Some((coherence, kick)), Some(ring)) = (self.coherence, &mut self.rings[index]) else {
            return Ok(true);
        };
        if ring.held.is_none() && coherence.queue.pending().is_some() {
            // The chains first: the writes before them are then all in the queue.
            let available = load(&ring.available(self.memory)?, INDEX)?;
            let count = available
                .wrapping_sub(ring.queue.next_avail())
                .wrapping_add(1);
            ring.held = coherence.queue.pending().map(|end| (count, end));
        }
        let Some((count, end)) = ring.held else {
            return Ok(true);
        };
        let may_leave = coherence.queue.has_applied_or_rings(end, kick);
        if may_leave {
            ring.held = (count > 1).then(|| (count - 1, end));
        }
        Ok(may_leave)
    }

    /// As [`pop`](Self::pop), with the descriptors still in guest memory.
    pub fn pop_descriptors(
        &mut self,
        index: usize,
    ) -> Result<Option<DescriptorChain<Memory>>, Fault> {
        let memory = self.memory.clone();
        let Some((ring, _)) = self.with_more(index)? else {
            return Ok(None);
        };
        let mut chains = ring.queue.iter(memory).map_err(|_| Fault::Overrun)?;
        Ok(chains.next())
    }

    /// The queue and its available ring, if this pass may take a chain from it.
    #[inline]
    fn with_more(&mut self, index: usize) -> Result<Option<(&mut Ring, VolatileSlice<'a>)>, Fault> {
        let Some(ring) = &mut self.rings[index] else {
            return Ok(None);
        };
        if ring.budget == 0 {
            self.unfinished = true;
            return Ok(None);
        }
        let available = ring.available(self.memory)?;
        if !ring.has_more(self.memory, &available)? {
            return Ok(None);
        }
        ring.budget -= 1;
        Ok(Some((ring, available)))
    }

    #[inline(always)]
    pub fn check(&mut self, index: usize, head: u16) -> Result<Chain<'a>, Fault> {
        (self.table(index)?).chain(self.memory, head, self.written.as_deref_mut())
    }

    #[inline(always)]
    pub fn table(&self, index: usize) -> Result<Table, Fault> {
        let ring = self.rings[index].as_ref().ok_or(Fault::Layout)?;
        Ok(Table {
            address: ring.queue.desc_table(),
            entries: ring.size(),
        })
    }

    /// Returns the last `count` chains to the queue, unused.
    pub fn put_back(&mut self, index: usize, count: usize) {
        if let Some(Ring { queue, .. }) = &mut self.rings[index] {
            queue.set_next_avail(queue.next_avail().wrapping_sub(count as u16));
        }
    }

    #[inline]
    pub fn push(&mut self, index: usize, head: u16, written: usize) -> Result<(), Fault> {
        self.push_all(index, &[(head, written)])
    }

    /// Pushes a chain that an earlier pass took, perhaps before anyone was noting writes.
    pub fn push_late(&mut self, index: usize, head: u16, written: usize) -> Result<(), Fault> {
        if self.written.is_some() {
            self.check(index, head)?;
        }
        self.push(index, head, written)
    }

    /// The driver sees all of these chains or none, as it must those of one frame.
    #[inline]
    pub fn push_all(&mut self, index: usize, used: &[(u16, usize)]) -> Result<(), Fault> {
        let Some(Ring { queue, .. }) = &mut self.rings[index] else {
            return Ok(());
        };
        let size = usize::from(queue.size());
        let ring = area(self.memory, queue.used_ring(), used_len(queue))?;
        let mut next = queue.next_used();
        for &(head, written) in used {
            let place = ring.get_ref(ENTRIES + 8 * (usize::from(next) % size));
            let element = [u32::from(head), written as u32];
            place.map_err(|_| Fault::Layout)?.store(element);
            next = next.wrapping_add(1);
            self.has_input |= written > 0;
        }
        queue.set_next_used(next);
        Ok(())
    }

    /// Gives the guest what has been pushed, with an interrupt if it wants one.
    pub fn announce(&mut self) -> Result<(), Fault> {
        if let Some((coherence, _)) = self.coherence.filter(|_| mem::take(&mut self.has_input)) {
            coherence.watches.catch_up();
        }
        let mut wanted = false;
        for ring in self.rings.iter_mut().flatten() {
            wanted |= ring.publish(self.memory)?;
        }
        if wanted {
            (self.interrupt)();
        }
        Ok(())
    }
}
