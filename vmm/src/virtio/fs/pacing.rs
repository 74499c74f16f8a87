//! Decides when the queue of writes is applied, if nothing else has had it applied.
//!
//! The guest kicks once, for its first record. A timer then runs until the queue has lain empty for
//! a whole period, so a busy guest needs no further kick and an idle one no timer.

use std::io;
use std::mem;
use std::time::Duration;

use vmm_sys_util::timerfd::TimerFd;

use super::coherence::Coherence;
use super::coherence::page::IS_AWAKE;

const PERIOD: Duration = Duration::from_millis(5);

pub struct Pacing {
    pub timer: TimerFd,
    /// The queue's tail when the timer was set, while it runs.
    running_since: Option<u64>,
    has_expired: bool,
}

impl Pacing {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            timer: TimerFd::new()?,
            running_since: None,
            has_expired: false,
        })
    }

    pub fn expire(&mut self) {
        self.has_expired = true;
    }

    /// `needs_tick` has the timer run whatever the queue holds.
    pub fn is_due(&mut self, Coherence { page, queue, .. }: &Coherence, needs_tick: bool) -> bool {
        let has_expired = mem::take(&mut self.has_expired);
        if has_expired
            && self.running_since.take() == Some(queue.tail())
            && queue.pending().is_none()
        {
            // The guest looks at this after it has queued a record, and we at the queue after this.
            page.set(IS_AWAKE, 0);
        }
        let is_pending = queue.pending().is_some();
        let mut is_due = queue.take_hurry() || has_expired;
        if self.running_since.is_none()
            && (needs_tick || is_pending || page.get(IS_AWAKE).is_some_and(|is| is != 0))
        {
            // Setting a timer fails only for a bad time. Without one, nothing waits.
            match self.timer.reset(PERIOD, None) {
                Ok(()) => self.running_since = Some(queue.tail()),
                Err(_) => is_due = true,
            }
        }
        is_due && is_pending
    }
}
