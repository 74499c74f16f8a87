//! The page of its memory that X-LibOS shares with the file server: how far the queue of writes
//! has got, and when each file last changed. Nothing that is read from it is trusted.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::memory::{self, Memory, PAGE};

pub const HEAD: u64 = 0;
pub const IS_AWAKE: u64 = 8;
/// The address of the request port's buffer.
pub const PORT: u64 = 16;
pub const TAIL: u64 = 64;
pub const CLOCK: u64 = 128;
pub const GLANCE: u64 = 136;
pub const HAS_PORT: u64 = 144;
/// What the guest asks of the lock port.
pub const LOCK: u64 = 192;
const CHANGED: u64 = 256;
pub const SLOTS: u64 = 480;

pub const PORT_LEN: u64 = 68 << 10;

const NOWHERE: u64 = u64::MAX;

pub struct Page {
    pub memory: Memory,
    address: AtomicU64,
}

/// Nodes share these.
pub fn slot(node: u64) -> u64 {
    CHANGED + 8 * (node % SLOTS)
}

impl Page {
    pub fn new(memory: &Memory) -> Self {
        Self {
            memory: memory.clone(),
            address: AtomicU64::new(NOWHERE),
        }
    }

    pub fn fits(&self, address: u64) -> bool {
        address.is_multiple_of(PAGE)
            && memory::slice(&self.memory, address, PAGE as usize).is_some()
    }

    pub fn move_to(&self, address: Option<u64>) {
        self.address.store(address.unwrap_or(NOWHERE), SeqCst);
    }

    /// None unless the guest speaks X-LibOS's protocol.
    pub fn address(&self) -> Option<u64> {
        Some(self.address.load(SeqCst)).filter(|&address| address != NOWHERE)
    }

    /// Where the request port's buffer is, if the guest has one in its memory.
    pub fn port(&self) -> Option<u64> {
        let fits = |address: u64| memory::slice(&self.memory, address, PORT_LEN as usize).is_some();
        (self.get(PORT)).filter(|&address| address != 0 && fits(address))
    }

    /// The addresses and lengths of what the server writes outside any virtqueue.
    pub fn written_buffers(&self) -> impl Iterator<Item = (u64, u64)> {
        let page = self.address().map(|address| (address, PAGE));
        (page.into_iter()).chain(self.port().map(|address| (address, PORT_LEN)))
    }

    pub fn get(&self, offset: u64) -> Option<u64> {
        self.with_word(offset, |word| word.load(SeqCst))
    }

    pub fn set(&self, offset: u64, value: u64) {
        self.with_word(offset, |word| word.store(value, SeqCst));
    }

    fn with_word<T>(&self, offset: u64, action: impl FnOnce(&AtomicU64) -> T) -> Option<T> {
        memory::with_atomic(&self.memory, self.address()? + offset, action)
    }
}
