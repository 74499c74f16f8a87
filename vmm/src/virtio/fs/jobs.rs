//! Shares requests among the file threads, so that a file system which has stopped answering holds
//! up only the requests for its own files.
//!
//! One thread, the leader, takes requests from the queue and answers them in turn: handing each to
//! another thread would cost more than most take. A spare thread watches it. If the leader is stuck,
//! the watcher takes its place, and sets aside the requests for the same file system until the stuck
//! one has returned. So each file system has one request at a time, beside those that sync.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem};

use virtio_queue::DescriptorChain;
use virtiofsd::fuse::Opcode;
use vmm_sys_util::eventfd::EventFd;

use super::mounts::FileSystemId;
use super::service::Service;
use super::xlibos::wire::op;
use crate::memory::Memory;
use crate::sync::{event, lock, ring};
use crate::virtio::chain::Table;
use crate::virtio::{Fault, QUEUE_SIZE};

/// The leader and its spares. The allowlists let no thread be started later.
pub const THREADS: usize = 6;
/// How often the watcher looks at a busy leader.
const PATIENCE: Duration = Duration::from_millis(50);
/// These are known to wait for the disk, so they go straight to a spare thread.
const SYNCING: [u32; 11] = [
    Opcode::Fsync as u32,
    Opcode::Fsyncdir as u32,
    Opcode::Syncfs as u32,
    Opcode::Fallocate as u32,
    Opcode::CopyFileRange as u32,
    op::FSYNC,
    op::SYNCFS,
    op::FALLOCATE,
    op::COPY,
    op::CLONE,
    op::EXTENTS,
];
const MAX_SYNCING: usize = 3;
/// Where syncs take no longer than a read from a disk, handing one over costs more than it spares.
const QUICK_SYNC: Duration = Duration::from_micros(200);
/// So many in a row show that. A commit often has a sync with nothing to write before its real one.
const QUICK_IN_A_ROW: u8 = 16;

#[derive(Clone)]
pub enum Job {
    Request(Posted),
    /// Applies the queue of writes, which any request of X-LibOS does first too.
    CatchUp,
}

impl Job {
    fn opcode(&self) -> Option<u32> {
        match self {
            Self::Request(request) => Some(request.opcode),
            Self::CatchUp => None,
        }
    }
}

#[derive(Clone)]
pub struct Posted {
    pub queue: usize,
    pub opcode: u32,
    pub table: Table,
    pub chain: DescriptorChain<Memory>,
}

/// With the length of its reply.
pub type Finished = (Job, Result<usize, Fault>);

pub struct JobQueue {
    service: Arc<Service>,
    state: Mutex<State>,
    for_spares: Condvar,
    for_watcher: Condvar,
    /// Gives the leader a pass.
    pub bell: EventFd,
}

#[derive(Default)]
struct State {
    /// Counts resets, so that a late answer does not land in a new queue.
    generation: u64,
    /// Counts the jobs that leaders have begun.
    serial: u64,
    current: Option<Job>,
    /// The jobs that former leaders are stuck in, by serial number.
    stuck: Vec<(u64, FileSystemId)>,
    set_aside: VecDeque<(Job, FileSystemId)>,
    /// Those for a spare thread, which none has begun.
    to_sync: VecDeque<Job>,
    syncing: usize,
    quick_syncs: QuickSyncs,
    finished: Vec<Finished>,
    has_leader: bool,
    has_watcher: bool,
    /// An idle VM runs no timer.
    watcher_sleeps: bool,
    idle_spares: usize,
    is_closed: bool,
}

impl JobQueue {
    pub fn new(service: Arc<Service>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            service,
            state: Mutex::default(),
            for_spares: Condvar::new(),
            for_watcher: Condvar::new(),
            bell: event()?,
        }))
    }

    /// Returns the job if the leader is to [run](Self::lead) it now.
    pub fn admit(&self, job: Job) -> Result<Option<Job>, Fault> {
        let mut state = lock(&self.state);
        if !state.stuck.is_empty()
            && let Some(place) = self.service.file_system_of(&job)
            && state.is_stuck(place)
        {
            if state.set_aside.len() >= super::QUEUES * usize::from(QUEUE_SIZE) {
                return Err(Fault::Overrun);
            }
            state.set_aside.push_back((job, place));
            return Ok(None);
        }
        let is_slow = |opcode| SYNCING.contains(&opcode) && !state.quick_syncs.cover(opcode);
        if !job.opcode().is_some_and(is_slow) || !state.has_room_to_sync() {
            return Ok(Some(job));
        }
        state.to_sync.push_back(job);
        // The spare may take this thread's CPU at once.
        drop(state);
        self.for_spares.notify_one();
        Ok(None)
    }

    /// The oldest job that was set aside, and whose file system has answered since.
    pub fn take_released(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        let is_free = |(_, place): &(Job, FileSystemId)| !state.is_stuck(*place);
        let index = state.set_aside.iter().position(is_free)?;
        state.set_aside.remove(index).map(|(job, _)| job)
    }

    pub fn take_finished(&self) -> Vec<Finished> {
        mem::take(&mut lock(&self.state).finished)
    }

    /// Makes `job` the leader's. The result answers it, and says whether its thread still leads.
    pub fn lead(self: &Arc<Self>, job: Job) -> impl FnOnce() -> bool + use<> {
        let mut state = lock(&self.state);
        state.serial += 1;
        state.current = Some(job.clone());
        if mem::take(&mut state.watcher_sleeps) {
            self.for_watcher.notify_one();
        }
        let (jobs, serial, generation) = (self.clone(), state.serial, state.generation);
        move || {
            let (result, mut state) = jobs.answer(&job);
            state.finish(generation, (job, result));
            let still_leads = state.serial == serial && state.current.take().is_some();
            if !still_leads {
                state.stuck.retain(|&(stuck, _)| stuck != serial);
                ring(&jobs.bell);
            }
            still_leads
        }
    }

    fn answer(&self, job: &Job) -> (Result<usize, Fault>, MutexGuard<'_, State>) {
        let start = (job.opcode() == Some(op::FSYNC)).then(Instant::now);
        let result = self.service.answer(job);
        let time = start.map(|start| start.elapsed());
        let mut state = lock(&self.state);
        if let Some(time) = time {
            state.quick_syncs.note(time);
        }
        (result, state)
    }

    /// Works as a spare thread until it is this one's turn to lead. False once the device is closed.
    pub fn wait_to_lead(&self) -> bool {
        let mut state = lock(&self.state);
        while !state.is_closed {
            if !mem::replace(&mut state.has_leader, true) {
                ring(&self.bell);
                return true;
            } else if let Some(job) = state.to_sync.pop_front() {
                state = self.sync(state, job);
            } else if !mem::replace(&mut state.has_watcher, true) {
                state = self.watch(state);
                state.has_watcher = false;
                self.for_spares.notify_one();
            } else {
                state.idle_spares += 1;
                state = (self.for_spares.wait(state)).unwrap_or_else(PoisonError::into_inner);
                state.idle_spares -= 1;
            }
        }
        false
    }

    fn sync<'a>(&'a self, mut state: MutexGuard<'a, State>, job: Job) -> MutexGuard<'a, State> {
        let generation = state.generation;
        state.syncing += 1;
        drop(state);
        let (result, mut state) = self.answer(&job);
        state.syncing -= 1;
        state.finish(generation, (job, result));
        ring(&self.bell);
        state
    }

    /// Returns once the leader is stuck, and has been deposed.
    fn watch<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        while !state.is_closed {
            if state.current.is_none() {
                state.watcher_sleeps = true;
                let sleeps = |state: &mut State| state.watcher_sleeps && !state.is_closed;
                let woken = self.for_watcher.wait_while(state, sleeps);
                state = woken.unwrap_or_else(PoisonError::into_inner);
            }
            loop {
                let seen = state.serial;
                let woken = self.for_watcher.wait_timeout(state, PATIENCE);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
                if state.serial == seen {
                    break;
                }
            }
            if let Some(job) = state.current.take() {
                // A rename may have moved a mount.
                self.service.requests.mounts.expire();
                let place = self.service.file_system_of(&job).unwrap_or_default();
                let serial = state.serial;
                state.stuck.push((serial, place));
                state.has_leader = false;
                break;
            }
        }
        state
    }

    /// Whether a request has been taken from the queue, and its answer not yet put there.
    pub fn is_busy(&self) -> bool {
        let state = lock(&self.state);
        let held = state.stuck.len() + state.set_aside.len() + state.to_sync.len();
        state.current.is_some() || held + state.syncing + state.finished.len() > 0
    }

    pub fn reset(&self) {
        let mut state = lock(&self.state);
        state.generation += 1;
        state.set_aside.clear();
        state.to_sync.clear();
        state.finished.clear();
    }

    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.for_spares.notify_all();
        self.for_watcher.notify_all();
    }
}

impl State {
    fn is_stuck(&self, place: FileSystemId) -> bool {
        self.stuck.iter().any(|&(_, stuck)| stuck == place)
    }

    /// Otherwise the leader runs it: it must not wait behind a sync of another file system.
    fn has_room_to_sync(&self) -> bool {
        let waiting = self.to_sync.len();
        self.idle_spares > waiting && self.syncing + waiting < MAX_SYNCING
    }

    fn finish(&mut self, generation: u64, finished: Finished) {
        if generation == self.generation {
            self.finished.push(finished);
        }
    }
}

/// How many of the latest syncs of a file were quick.
#[derive(Default)]
struct QuickSyncs(u8);

impl QuickSyncs {
    fn note(&mut self, time: Duration) {
        self.0 = match time <= QUICK_SYNC {
            true => self.0.saturating_add(1),
            false => 0,
        };
    }

    /// Whether the leader may as well answer such a request itself.
    fn cover(&self, opcode: u32) -> bool {
        opcode == op::FSYNC && self.0 >= QUICK_IN_A_ROW
    }
}

#[test]
fn one_slow_sync_sends_the_next_to_spare_threads() {
    let mut quick = QuickSyncs::default();
    for _ in 0..2 {
        for _ in 0..QUICK_IN_A_ROW {
            assert!(!quick.cover(op::FSYNC));
            quick.note(QUICK_SYNC);
        }
        (0..300).for_each(|_| quick.note(Duration::ZERO));
        assert!(quick.cover(op::FSYNC) && !quick.cover(op::SYNCFS));
        quick.note(2 * QUICK_SYNC);
    }
}
