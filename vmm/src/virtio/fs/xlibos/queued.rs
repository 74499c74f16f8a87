//! Applies the guest's queue. It is in the guest's memory, so each record is read once, and checked.

use std::io;
use std::mem::{self, offset_of};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use vm_memory::ByteValued;

use super::wire::{REQUEST_LEN, Request, ask, op};
use super::{Parts, Server, read_parts};
use crate::memory::{self, Memory};
use crate::sync::lock;
use crate::virtio::Fault;
use crate::virtio::buffers::Buffers;
use crate::virtio::fs::coherence::{Ring, Window};

const MAX_SIZE: u64 = 4 << 20;
const ALIGNMENT: u64 = REQUEST_LEN as u64;
/// In one window, which keeps their events well within inotify's own queue.
const BATCH: usize = 256;
/// For each page that it fills, Linux may check all pieces that are left.
const MAX_MERGED: usize = 32;

pub fn fits(memory: &Memory, ring: Ring) -> bool {
    (ALIGNMENT..=MAX_SIZE).contains(&ring.size)
        && (ring.size | ring.tail).is_multiple_of(ALIGNMENT)
        && ring.tail < u64::MAX / 2
        && memory::slice(memory, ring.address, ring.size as usize).is_some()
}

fn is_last_use(request: &Request) -> bool {
    request.op == op::UNLINK && request.has(ask::LAST_USE)
}

#[derive(Clone)]
struct Records<'a> {
    memory: &'a Memory,
    ring: Ring,
    head: u64,
}

impl<'a> Records<'a> {
    /// The next request, what follows it, and the room that both take.
    fn peek(&self) -> Result<(Request, Buffers<'a>, u64), Fault> {
        let start = self.ring.tail % self.ring.size;
        let most = (self.head - self.ring.tail).min(self.ring.size - start);
        let slice = memory::slice(self.memory, self.ring.address + start, most as usize);
        let (slice, mut request) = (slice.ok_or(Fault::Address)?, Request::default());
        slice.copy_to(request.as_mut_slice());
        let room = u64::from(request.len).next_multiple_of(ALIGNMENT);
        let len = (request.len as usize).checked_sub(REQUEST_LEN);
        let body = len.and_then(|len| slice.subslice(REQUEST_LEN, len).ok());
        let body = body.filter(|_| room <= most && op::QUEUED.contains(&request.op));
        let mut rest = Buffers::default();
        rest.append(body.ok_or(Fault::Request)?);
        Ok((request, rest, room))
    }

    /// Writes that follow each other in a file come as one.
    fn next(&mut self) -> Result<(Request, Buffers<'a>), Fault> {
        let (first, mut data, room) = self.peek()?;
        self.ring.tail += room;
        while first.op == op::WRITE && self.ring.tail < self.head && data.count() < MAX_MERGED {
            let (next, more, room) = self.peek()?;
            let end = first.offset.wrapping_add(data.len() as u64);
            if (next.op, next.node, next.flags, next.offset)
                == (op::WRITE, first.node, first.flags, end)
            {
                more.slices().for_each(|&slice| data.append(slice));
            } else if next.op != op::NOTHING {
                break;
            }
            self.ring.tail += room;
        }
        Ok((first, data))
    }

    /// The guest may withdraw a lock's record until this. Says whether it has not.
    fn claim(&self, place: u64) -> Result<bool, Fault> {
        let address = self.ring.address + place % self.ring.size + offset_of!(Request, op) as u64;
        let take = |word: &AtomicU32| word.swap(op::NOTHING, SeqCst) == op::LOCK;
        memory::with_atomic(self.memory, address, take).ok_or(Fault::Address)
    }
}

impl Server {
    /// Applies what has been queued so far. After a fault, nothing waits for the queue any more.
    pub fn apply_queue(&self) -> Result<(), Fault> {
        let Some(head) = self.coherence.queue.pending() else {
            return Ok(());
        };
        let _only_one = lock(&self.applying);
        self.apply_up_to(head)
            .inspect_err(|_| self.coherence.detach())
    }

    fn apply_up_to(&self, head: u64) -> Result<(), Fault> {
        let queue = &self.coherence.queue;
        let (memory, ring) = (&self.coherence.page.memory, queue.ring());
        // Another thread may have got further meanwhile, but no further than the guest has.
        let latest = queue.pending().unwrap_or(ring.tail);
        if latest.wrapping_sub(ring.tail) > ring.size {
            return Err(Fault::Overrun);
        }
        let head = head.min(latest);
        let mut records = Records { memory, ring, head };
        while records.ring.tail < head {
            let mut window = self.coherence.watches.window();
            self.apply_batch(&mut window, &mut records)?;
            drop(window);
            queue.advance(records.ring.tail);
        }
        Ok(())
    }

    /// A new file gets its watch after the changes that fill it, whose events would only be dropped.
    fn apply_batch<'w>(
        &self,
        window: &mut Window<'w>,
        records: &mut Records<'w>,
    ) -> Result<(), Fault> {
        let (mut made, mut left, mut has_forgone) = (None, BATCH, false);
        while records.ring.tail < records.head && left > 0 {
            let place = records.ring.tail;
            let (request, rest) = records.next()?;
            if request.op == op::NOTHING || (request.op == op::LOCK && !records.claim(place)?) {
                continue;
            }
            if is_last_use(&request) && !mem::replace(&mut has_forgone, true) {
                self.forgo_ahead(records.clone(), left);
            }
            // A subscriber to its directory would take those events for another's.
            let fills = |node: &mut u64| {
                matches!(request.op, op::WRITE | op::SETATTR)
                    && request.node == *node
                    && !self.coherence.watches.has_subscribers()
            };
            if let Some(node) = made.take_if(|node| !fills(node)) {
                self.watch_made(node);
            }
            if self.apply(window, request, rest)? && request.op == op::MAKE {
                made = Some(request.other);
            }
            left -= 1;
        }
        if let Some(node) = made {
            self.watch_made(node);
        }
        Ok(())
    }

    /// Ends the watches of all files that the next records remove. Each that ends alone can have the
    /// host's kernel wake a thread to free it. A directory's is spared the events of its files too.
    fn forgo_ahead(&self, mut records: Records, mut left: usize) {
        let watches = &self.coherence.watches;
        // A subscriber would take the events of the changes before that for another's.
        if watches.has_subscribers() {
            return;
        }
        while records.ring.tail < records.head
            && left > 0
            && let Ok((request, _)) = records.next()
        {
            if is_last_use(&request) {
                watches.forgo(request.other);
            }
            left -= 1;
        }
    }

    fn watch_made(&self, node: u64) {
        let writer = self.held(node, ask::FOR_WRITING);
        let watch = |file| self.watch(&file, writer.as_deref(), true);
        if !(self.requests.session.resolve(node).and_then(watch)).is_ok_and(|has| has) {
            // The guest has taken it for watched.
            self.coherence.watches.spoil(node);
        }
    }

    /// Says whether the host has accepted it.
    fn apply<'w>(
        &self,
        window: &mut Window<'w>,
        request: Request,
        mut rest: Buffers<'w>,
    ) -> Result<bool, Fault> {
        let parts = match request.op {
            op::WRITE => Parts::new(),
            _ => read_parts(&request, &mut rest)?,
        };
        let outcome = self.call(window, request, &parts, rest).run();
        Ok((outcome.inspect_err(|error| self.fail(&request, &parts, error))).is_ok())
    }

    /// The guest believes that the change was made. It learns otherwise when it next asks.
    fn fail(&self, request: &Request, parts: &[u8], error: &io::Error) {
        let Request { node, other, .. } = *request;
        let (misjudged, is_loss) = match request.op {
            op::RENAME => (vec![node, other, request.offset, request.size], true),
            op::MAKE | op::LINK => (vec![node, other], true),
            op::UNLINK => (vec![node, other], error.kind() != io::ErrorKind::NotFound),
            op::HOLD => (vec![node], request.has(ask::FOR_WRITING)),
            op::CLOSE | op::TOUCH | op::WAKE => (vec![], false),
            _ => (vec![node], true),
        };
        if is_loss {
            let mut path = self
                .requests
                .session
                .tables()
                .nodes
                .whereabouts(node)
                .unwrap_or_default();
            if misjudged.len() > 1 {
                let name = parts.split(|&byte| byte == 0).next().unwrap_or_default();
                path = format!("{path}/{}", String::from_utf8_lossy(name));
            }
            let blamed = if request.op == op::MAKE {
                &misjudged[..]
            } else {
                &[node]
            };
            self.failures.note(blamed, &path, error);
        }
        misjudged
            .into_iter()
            .for_each(|node| self.coherence.watches.spoil(node));
    }
}
