//! Answers X-LibOS's short requests on the thread of the vCPU that asks. Waking a file thread, and
//! then the vCPU, costs more than most of them do.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::muting::Muting;
use super::service::Service;
use crate::exit::ExitReason;

/// A request that takes longer has probably waited for a disk, while the vCPU had other work.
const SLOW: Duration = Duration::from_micros(500);
/// Slow requests may have one part in so many of the time.
const SHARE: u32 = 20;
/// They may take their share of this much at once.
const BURST: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(1);

pub struct RequestPort {
    service: Arc<Service>,
    muting: Arc<Muting>,
    allowance: Mutex<Allowance>,
}

impl RequestPort {
    pub(super) fn new(service: Arc<Service>, muting: Arc<Muting>) -> Self {
        service.xlibos.offer_port();
        Self {
            service,
            muting,
            allowance: Allowance::new(Instant::now()).into(),
        }
    }

    /// Carries out the request that is in the guest's port buffer, and gives the length of the
    /// reply's data. None leaves it to a file thread.
    pub fn read(&self) -> Result<Option<u32>, ExitReason> {
        let (service, start) = (&self.service, Instant::now());
        let (Ok(_alone), Ok(mut allowance)) = (service.turn.try_write(), self.allowance.try_lock())
        else {
            return Ok(None);
        };
        let request = allowance
            .is_left(start)
            .then(|| service.xlibos.port_request());
        let Some(request) = request.flatten() else {
            return Ok(None);
        };
        self.muting.mute();
        let len = service.xlibos.answer_by_port(request);
        allowance.spend(start, Instant::now());
        len.map(Some).map_err(|fault| fault.blame("virtio-fs"))
    }
}

/// Bounds the time for which slow requests keep a vCPU out of the guest.
struct Allowance {
    /// When those so far will have had no more than their share.
    paid_at: Instant,
}

impl Allowance {
    fn new(now: Instant) -> Self {
        Self { paid_at: now }
    }

    fn is_left(&self, now: Instant) -> bool {
        self.paid_at <= now + BURST
    }

    fn spend(&mut self, start: Instant, end: Instant) {
        if end > start + SLOW {
            let due = self.paid_at.max(start) + (end - start) * SHARE;
            self.paid_at = due.min(end + BURST + LONGEST_REST);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The part of ten seconds that the vCPU spends on requests, if they come without a pause.
    fn share_taken(each: Duration) -> f64 {
        let (begin, all) = (Instant::now(), Duration::from_secs(10));
        let (mut allowance, mut now, mut taken) = (Allowance::new(begin), begin, Duration::ZERO);
        while now < begin + all {
            if allowance.is_left(now) {
                allowance.spend(now, now + each);
                taken += each;
            }
            now += each;
        }
        taken.div_duration_f64(all)
    }

    #[test]
    fn only_slow_requests_are_rationed() {
        assert_eq!(share_taken(SLOW), 1.0);
        for milliseconds in [1, 8, 50] {
            let share = share_taken(Duration::from_millis(milliseconds));
            assert!((0.045..0.06).contains(&share), "{share}");
        }
    }

    #[test]
    fn a_long_stall_is_forgiven_within_a_second() {
        let start = Instant::now();
        let (mut allowance, end) = (Allowance::new(start), start + Duration::from_secs(600));
        allowance.spend(start, end);
        assert!(!allowance.is_left(end + LONGEST_REST / 2));
        assert!(allowance.is_left(end + LONGEST_REST));
    }
}
