//! Lets go of the files that others have deleted, because a descriptor keeps their disk space.
//!
//! The guest opens a cached file before the server hears of that. So one sweep only finds such a
//! file, and the next closes it.

use std::io;
use std::mem;
use std::time::Duration;

use vmm_sys_util::timerfd::TimerFd;

use super::Server;
use crate::sync::lock;

const PERIOD: Duration = Duration::from_secs(1);

pub struct Sweep {
    pub timer: TimerFd,
    is_timed: bool,
    is_due: bool,
    found: Vec<u64>,
}

impl Sweep {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            timer: TimerFd::new()?,
            is_timed: false,
            is_due: false,
            found: Vec::new(),
        })
    }
}

impl Server {
    pub fn plan_sweep(&self) {
        let sweep = &mut *lock(&self.sweep);
        let has_work = || !sweep.found.is_empty() || self.coherence.watches.has_suspects();
        if !sweep.is_timed && !sweep.is_due && has_work() {
            // It fails only for a bad time.
            sweep.is_timed = sweep.timer.reset(PERIOD, None).is_ok();
        }
    }

    pub fn want_sweep(&self) {
        let sweep = &mut *lock(&self.sweep);
        (sweep.is_timed, sweep.is_due) = (false, true);
    }

    pub(super) fn is_sweep_due(&self) -> bool {
        lock(&self.sweep).is_due
    }

    pub(super) fn sweep_if_due(&self) {
        if !mem::take(&mut lock(&self.sweep).is_due) {
            return;
        }
        let suspects = self.coherence.watches.take_suspects().into_iter();
        let found = Vec::from_iter(suspects.filter(|&node| self.why_unwanted(node).is_some()));
        let earlier = mem::replace(&mut lock(&self.sweep).found, found);
        earlier.into_iter().for_each(|node| self.close_idle(node));
    }

    fn why_unwanted(&self, node: u64) -> Option<Reason> {
        let session = &self.requests.session;
        let is_mapped = self.dax().is_some_and(|dax| dax.has(node));
        (is_mapped || session.tables().nodes.is_live_file(node)).then_some(())?;
        // Asking a network file system could hold this thread.
        let watch = self.coherence.watches.status(node);
        match watch.and_then(|_| session.resolve(node).ok()?.attr().ok()) {
            Some(attr) => (attr.nlink == 0).then_some(Reason::Deleted),
            None => Some(Reason::OutOfSight),
        }
    }

    fn close_idle(&self, node: u64) {
        let Some(reason) = self.why_unwanted(node) else {
            return;
        };
        let mut tables = self.requests.session.tables();
        if tables.nodes.suspect_if_open(node) {
            return;
        }
        let inode = tables.nodes.evict(node);
        if reason == Reason::Deleted {
            // A new file may get its name and its inode number.
            tables.nodes.lose_name(node);
        }
        // Freeing a large file takes long.
        drop(tables);
        drop(inode);
        if let Some(dax) = self.dax() {
            dax.vacate(node);
        }
    }
}

#[derive(PartialEq)]
enum Reason {
    Deleted,
    /// Its deletion would go unnoticed.
    OutOfSight,
}
