//! How far the guest's queue of writes has been applied, and who waits for that.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

use super::page::{HEAD, Page, TAIL};
use crate::sync::{event, lock, ring};

/// How long the end of a VM waits for a file system that has stopped answering.
const PATIENCE: Duration = Duration::from_secs(5);

/// The queue's place in guest memory, and the bytes that have ever been taken from it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ring {
    pub address: u64,
    pub size: u64,
    pub tail: u64,
}

pub struct WriteQueue {
    page: Arc<Page>,
    place: Mutex<(u64, u64)>,
    tail: AtomicU64,
    is_wanted: AtomicBool,
    /// Gives the file server a pass.
    pub bell: Arc<EventFd>,
    /// The kicks of the devices that hold something back.
    waiters: Mutex<Vec<Arc<EventFd>>>,
}

impl WriteQueue {
    pub fn new(page: Arc<Page>) -> io::Result<Self> {
        Ok(Self {
            page,
            place: Mutex::default(),
            tail: AtomicU64::new(0),
            is_wanted: AtomicBool::new(false),
            bell: event()?.into(),
            waiters: Mutex::default(),
        })
    }

    pub fn attach(&self, ring: Ring) {
        *lock(&self.place) = (ring.address, ring.size);
        self.advance(ring.tail);
    }

    pub fn ring(&self) -> Ring {
        let ((address, size), tail) = (*lock(&self.place), self.tail());
        Ring {
            address,
            size,
            tail,
        }
    }

    pub fn tail(&self) -> u64 {
        self.tail.load(SeqCst)
    }

    /// Where the queue ends, unless all of it has been applied.
    pub fn pending(&self) -> Option<u64> {
        self.page.get(HEAD).filter(|&head| head != self.tail())
    }

    pub fn has_applied(&self, end: u64) -> bool {
        self.tail() >= end || self.pending().is_none()
    }

    /// The others on the host can now see all that came before `tail`.
    pub fn advance(&self, tail: u64) {
        self.tail.store(tail, SeqCst);
        self.page.set(TAIL, tail);
        let waiters = mem::take(&mut *lock(&self.waiters));
        waiters.iter().for_each(|kick| ring(kick));
    }

    /// Has the file server apply the queue now.
    pub fn hurry(&self) {
        if !self.is_wanted.swap(true, SeqCst) {
            ring(&self.bell);
        }
    }

    pub fn take_hurry(&self) -> bool {
        self.is_wanted.swap(false, SeqCst)
    }

    /// Says whether it has been applied up to `end`. If not, `kick` is rung when it has got further.
    pub fn has_applied_or_rings(&self, end: u64, kick: &Arc<EventFd>) -> bool {
        let mut waiters = lock(&self.waiters);
        if self.has_applied(end) {
            return true;
        }
        if !waiters.iter().any(|waiter| Arc::ptr_eq(waiter, kick)) {
            waiters.push(kick.clone());
        }
        drop(waiters);
        self.hurry();
        false
    }

    /// Waits for what is queued now. False if the host has not taken it in time.
    pub fn flush(&self) -> bool {
        let (start, end) = (Instant::now(), self.pending());
        while end.is_some_and(|end| !self.has_applied(end)) {
            if start.elapsed() > PATIENCE {
                return false;
            }
            self.hurry();
            thread::park_timeout(Duration::from_micros(200));
        }
        true
    }
}
