//! Moves frames from the tap into the guest's buffers.

use std::collections::VecDeque;
use std::fs::File;

use super::{BUFFER_COUNT, HEADER_LEN, MAX_PACKET, MERGE_BUFFERS, RX};
use crate::virtio::buffers::Buffers;
use crate::virtio::chain::{Chain, MAX_CHAIN};
use crate::virtio::{Fault, Queues};

/// After a packet of this length, it pays to gather buffers for the largest before each read.
const BULK_PACKET: usize = 8192;

pub struct Receiver {
    pub readable: bool,
    /// The last packet was large.
    is_bulk: bool,
    incoming: Vec<u8>,
    /// The length of a packet in `incoming` that waits for the guest's buffers.
    waiting: Option<usize>,
}

impl Receiver {
    pub fn new() -> Self {
        Self {
            readable: true,
            is_bulk: false,
            incoming: vec![0; MAX_PACKET],
            waiting: None,
        }
    }

    pub fn receive(&mut self, tap: &File, queues: &mut Queues) -> Result<(), Fault> {
        loop {
            if self.waiting.is_none() && self.is_bulk {
                self.receive_in_place(tap, queues)?;
            }
            if self.waiting.is_none() && self.readable {
                self.waiting = self.note(|into| rustix::io::read(tap, into).ok());
            }
            match self.waiting {
                Some(len) if deliver(&mut self.incoming[..len], queues)? => self.waiting = None,
                _ => return Ok(()),
            }
        }
    }

    /// Makes one read, and returns the length of the packet if there was one.
    fn note(&mut self, read: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<usize> {
        let len = read(&mut self.incoming).filter(|len| (HEADER_LEN..=MAX_PACKET).contains(len));
        self.readable = len.is_some();
        self.is_bulk = len.map_or(self.is_bulk, |len| len >= BULK_PACKET);
        len
    }

    /// Reads without a copy, while packets are large and the guest has room for the largest.
    fn receive_in_place(&mut self, tap: &File, queues: &mut Queues) -> Result<(), Fault> {
        let mut room = Room::default();
        while self.readable && self.is_bulk && room.grow_to(MAX_PACKET, queues)? {
            let mut buffers = room.buffers();
            if buffers.count() > MAX_CHAIN {
                break;
            }
            if let Some(len) = self.note(|_| buffers.read_from(tap, MAX_PACKET).ok()) {
                room.give(len, queues)?;
            }
        }
        queues.put_back(RX, room.chains.len());
        Ok(())
    }
}

/// False if the packet must wait for more buffers. One that could never fit is dropped.
fn deliver(packet: &mut [u8], queues: &mut Queues) -> Result<bool, Fault> {
    match &mut queues.pop(RX)? {
        Some(chain) if chain.writable.len() >= packet.len() => {
            packet[BUFFER_COUNT].copy_from_slice(&1u16.to_le_bytes());
            let written = chain.writable.write(packet);
            queues.push(RX, chain.head, written).map(|()| true)
        }
        first => {
            queues.put_back(RX, usize::from(first.is_some()));
            deliver_in_parts(packet, queues)
        }
    }
}

fn deliver_in_parts(packet: &[u8], queues: &mut Queues) -> Result<bool, Fault> {
    let mut room = Room::default();
    if !room.grow_to(packet.len(), queues)? {
        queues.put_back(RX, room.chains.len());
        return Ok(room.is_full(queues));
    }
    room.buffers().write(packet);
    room.give(packet.len(), queues).map(|()| true)
}

/// Chains that have been taken from the queue, and hold nothing yet.
#[derive(Default)]
struct Room<'a> {
    chains: VecDeque<Chain<'a>>,
    len: usize,
}

impl<'a> Room<'a> {
    /// Whether it has as many chains as one packet may take.
    fn is_full(&self, queues: &Queues) -> bool {
        let merges = queues.features() & MERGE_BUFFERS != 0;
        self.chains.len() >= if merges { queues.size(RX).max(1) } else { 1 }
    }

    fn grow_to(&mut self, len: usize, queues: &mut Queues<'a>) -> Result<bool, Fault> {
        while self.len < len && !self.is_full(queues) {
            let Some(chain) = queues.pop(RX)? else { break };
            if chain.writable.len() < HEADER_LEN {
                return Err(Fault::Short);
            }
            self.len += chain.writable.len();
            self.chains.push_back(chain);
        }
        Ok(self.len >= len)
    }

    fn buffers(&self) -> Buffers<'a> {
        let mut all = Buffers::default();
        let slices = self.chains.iter().flat_map(|chain| chain.writable.slices());
        slices.for_each(|slice| all.append(*slice));
        all
    }

    /// Hands the guest the chains that now hold a packet of this length.
    fn give(&mut self, mut len: usize, queues: &mut Queues) -> Result<(), Fault> {
        let (mut used, mut first) = (Vec::new(), None);
        while len > 0 {
            let chain = self.chains.pop_front().ok_or(Fault::Short)?;
            let part = chain.writable.len().min(len);
            self.len -= chain.writable.len();
            len -= part;
            used.push((chain.head, part));
            first.get_or_insert(chain.writable);
        }
        let mut header = first.ok_or(Fault::Short)?;
        header.split_front(BUFFER_COUNT.start)?;
        header.write(&(used.len() as u16).to_le_bytes());
        queues.push_all(RX, &used)
    }
}
