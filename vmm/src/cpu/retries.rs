//! Paces a vCPU for which KVM_RUN returns EAGAIN.
//!
//! It does so once or twice for a vCPU that is being woken. Newer hosts also do so at once, and for
//! as long as they cannot start KVM's own thread.

use std::time::{Duration, Instant};

const FREE_TRIES: u32 = 4;
const LONGEST_DELAY: Duration = Duration::from_millis(100);
/// Failures that are further apart than this have nothing to do with each other.
const GAP: Duration = Duration::from_secs(2);
/// About ten seconds' worth.
const MAX_TRIES: u32 = 110;

#[derive(Default)]
pub struct Retries {
    count: u32,
    last: Option<Instant>,
}

impl Retries {
    /// Notes a failure. `None` once it is time to give up.
    pub fn next_delay(&mut self, now: Instant) -> Option<Duration> {
        let follows = self.last.replace(now).is_some_and(|last| now - last < GAP);
        self.count = if follows { self.count + 1 } else { 0 };
        let doublings = self.count.saturating_sub(FREE_TRIES).min(16);
        let delay = Duration::from_millis((1 << doublings) - 1).min(LONGEST_DELAY);
        (self.count < MAX_TRIES).then_some(delay)
    }
}

#[test]
fn only_failures_in_a_row_wait_and_end() {
    let (mut retries, start) = (Retries::default(), Instant::now());
    let mut now = start;
    for _ in 0..1000 {
        now += GAP;
        assert_eq!(retries.next_delay(now), Some(Duration::ZERO));
    }
    let first = now;
    while let Some(delay) = retries.next_delay(now) {
        now += delay;
    }
    assert_eq!((now - first).as_secs(), 10);
}
