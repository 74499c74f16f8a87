//! A virtio driver for tests. The device runs under its real seccomp allowlist,
//! but only when the test lets it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::mmio::*;
use super::queue::QUEUE_SIZE;
use super::{Device, Watcher, Worker};
use crate::error::Error;
use crate::exit::{Ending, ExitReason};
use crate::memory::{self, Memory};
use crate::seccomp::{self, Kind, allow, allow_if};

pub const NEXT: u16 = VRING_DESC_F_NEXT as u16;
pub const WRITE: u16 = VRING_DESC_F_WRITE as u16;
pub const INDIRECT: u16 = VRING_DESC_F_INDIRECT as u16;

pub const MEMORY: u64 = 4 * ARENA;
/// Each queue's rings, and then its buffers.
const ARENA: u64 = 8 << 20;
const BUFFERS: u64 = 0x1_0000;

pub struct Driver {
    pub memory: Memory,
    pub transport: Arc<Transport>,
    interrupted: Arc<AtomicBool>,
    queues: [DriverQueue; 3],
    turns: (Sender<()>, Receiver<Option<Result<(), ExitReason>>>),
}

#[derive(Clone, Default)]
struct DriverQueue {
    next_descriptor: u16,
    next_buffer: u64,
    available: u16,
    used: u16,
    /// The writable buffers of each chain that the device has.
    offered: HashMap<u16, Vec<(u64, usize)>>,
}

/// The descriptor table, the available ring and the used ring.
pub fn rings(queue: usize) -> [u64; 3] {
    [0x1000, 0x4000, 0x6000].map(|offset| queue as u64 * ARENA + offset)
}

/// Puts the calling thread under that kind's allowlist.
pub fn confine(kind: Kind) {
    // The test runner's threads have made malloc arenas, and glibc reads a
    // file in /proc to trim one.
    let malloc = [
        allow_if(libc::SYS_openat, 0, libc::AT_FDCWD as u32 as u64),
        allow(libc::SYS_read),
    ];
    seccomp::confine(&[&kind.allowlist()[..], &malloc].concat()).unwrap();
}

impl Driver {
    pub fn new<D: Device>(
        kind: Kind,
        make: impl FnOnce(Watcher, &Memory) -> Result<D, Error>,
    ) -> Self {
        let memory = memory::allocate(MEMORY).unwrap();
        let mut worker = Worker::new(&memory, &Arc::new(Ending::new().unwrap())).unwrap();
        if kind == Kind::Devices {
            worker = worker.moderated();
        }
        let interrupted = Arc::new(AtomicBool::new(false));
        let flag = interrupted.clone();
        let interrupt = Box::new(move || flag.store(true, Ordering::SeqCst));
        let transport = worker
            .add(interrupt, |watcher| make(watcher, &memory))
            .unwrap();
        let ((ask, asked), (tell, told)) = (channel(), channel());
        thread::spawn(move || {
            confine(kind);
            for () in asked {
                let idle = (0..1000)
                    .map(|_| worker.turn(0))
                    .find(|turn| !matches!(turn, Ok(1..)));
                tell.send(idle.map(|turn| turn.map(drop))).unwrap();
            }
        });
        Self {
            memory,
            transport,
            interrupted,
            queues: Default::default(),
            turns: (ask, told),
        }
    }

    pub fn get(&self, register: u64) -> u32 {
        let mut value = [0; 4];
        self.transport.read(register, &mut value);
        u32::from_le_bytes(value)
    }

    pub fn set(&self, register: u64, value: u32) {
        self.transport
            .write(register, &value.to_le_bytes())
            .unwrap();
    }

    /// Resets the device and sets it up, all but for the last step.
    pub fn configure(&mut self, features: u64) {
        self.set(STATUS, 0);
        self.queues = Default::default();
        for half in 0..2 {
            self.set(DRIVER_FEATURES_SELECT, half);
            self.set(DRIVER_FEATURES, (features >> (32 * half)) as u32);
        }
        self.set(STATUS, FEATURES_OK);
        for queue in 0..self.queues.len() {
            self.set(QUEUE_SELECT, queue as u32);
            self.set(QUEUE_SIZE_CHOSEN, QUEUE_SIZE.into());
            for (register, address) in (QUEUE_ADDRESSES..).step_by(16).zip(rings(queue)) {
                self.set(register, address as u32);
                self.poke(address, 0u32);
            }
            self.set(QUEUE_READY, 1);
        }
    }

    pub fn start(&mut self, features: u64) {
        self.configure(features | VERSION_1 | EVENT_INDEX);
        self.set(STATUS, FEATURES_OK | DRIVER_OK);
    }

    /// Takes over another driver's memory and its device's saved state.
    pub fn resume(&mut self, other: &Self) {
        let mut all = vec![0; MEMORY as usize];
        other.memory.read_slice(&mut all, GuestAddress(0)).unwrap();
        self.memory.write_slice(&all, GuestAddress(0)).unwrap();
        self.queues = other.queues.clone();
        self.transport
            .restore(&other.transport.save().unwrap())
            .unwrap();
    }

    pub fn poke<T: ByteValued>(&self, address: u64, value: T) {
        self.memory.write_obj(value, GuestAddress(address)).unwrap();
    }

    pub fn peek<T: ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    fn allocate(&mut self, queue: usize, len: usize) -> u64 {
        let next = &mut self.queues[queue].next_buffer;
        if BUFFERS + *next + len as u64 > ARENA {
            *next = 0;
        }
        *next += len as u64;
        queue as u64 * ARENA + BUFFERS + *next - len as u64
    }

    /// Offers a chain of these readable buffers, then writable ones of these sizes.
    pub fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[usize]) {
        let mut buffers = Vec::new();
        for bytes in readable {
            let address = self.allocate(queue, bytes.len());
            self.memory
                .write_slice(bytes, GuestAddress(address))
                .unwrap();
            buffers.push((address, bytes.len() as u32, 0));
        }
        for &len in writable {
            buffers.push((self.allocate(queue, len), len as u32, WRITE));
        }
        self.offer_raw(queue, &buffers);
    }

    /// Offers a chain of addresses, lengths and flags.
    pub fn offer_raw(&mut self, queue: usize, buffers: &[(u64, u32, u16)]) {
        let head = self.queues[queue].next_descriptor;
        let mut index = head;
        for (count, &(address, len, flags)) in (1..).zip(buffers) {
            let flags = if count < buffers.len() {
                flags | NEXT
            } else {
                flags
            };
            let next = (index + 1) % QUEUE_SIZE;
            self.poke(
                rings(queue)[0] + 16 * u64::from(index),
                Descriptor::new(address, len, flags, next),
            );
            index = next;
        }
        let writable = buffers.iter().filter(|buffer| buffer.2 & WRITE != 0);
        let writable = writable.map(|&(address, len, _)| (address, len as usize));
        self.queues[queue].offered.insert(head, writable.collect());
        self.queues[queue].next_descriptor = index;
        self.publish(queue, head);
    }

    /// Makes a chain available, and kicks only if the device has asked for it.
    pub fn publish(&mut self, queue: usize, head: u16) {
        let [_, available, used] = rings(queue);
        let index = self.queues[queue].available;
        self.poke(available + 4 + 2 * u64::from(index % QUEUE_SIZE), head);
        self.poke(available + 2, index.wrapping_add(1));
        self.queues[queue].available = index.wrapping_add(1);
        if self.peek::<u16>(used + 4 + 8 * u64::from(QUEUE_SIZE)) == index {
            self.set(QUEUE_NOTIFY, queue as u32);
        }
    }

    /// Since the last call.
    pub fn was_interrupted(&self) -> bool {
        self.interrupted.swap(false, Ordering::SeqCst)
    }

    /// How many chains have been offered and not taken back.
    pub fn outstanding(&self, queue: usize) -> usize {
        self.queues[queue].offered.len()
    }

    /// Lets the device run until it has nothing to do.
    pub fn settle(&self) -> Result<(), ExitReason> {
        self.turns.0.send(()).unwrap();
        let outcome = self.turns.1.recv().expect("the device panicked");
        outcome.expect("the device never comes to rest")
    }

    /// What the device wrote into the next chain that it has used.
    pub fn take(&mut self, queue: usize) -> Option<Vec<u8>> {
        let (ring, index) = (rings(queue)[2], self.queues[queue].used);
        if self.peek::<u16>(ring + 2) == index {
            return None;
        }
        let [head, len] = self.peek::<[u32; 2]>(ring + 4 + 8 * u64::from(index % QUEUE_SIZE));
        self.queues[queue].used = index.wrapping_add(1);
        let mut written = Vec::new();
        for (address, size) in self.queues[queue]
            .offered
            .remove(&(head as u16))
            .expect("a chain that was not offered")
        {
            let start = written.len();
            written.resize((start + size).min(len as usize), 0);
            self.memory
                .read_slice(&mut written[start..], GuestAddress(address))
                .unwrap();
        }
        assert_eq!(
            written.len(),
            len as usize,
            "the device claims more than fits"
        );
        Some(written)
    }
}
