//! When to stop copying a guest that runs on, and how much to slow it until then.

use std::time::Duration;

const MAX_PASSES: u32 = 40;
/// Less than this is not worth another pass on any link.
const NEGLIGIBLE: u64 = 256 << 10;
/// The share of its time, in percent, that the guest is held back at each step.
const THROTTLES: [u32; 7] = [0, 50, 75, 88, 94, 97, 99];

pub struct Pace {
    downtime: Duration,
    /// Within the downtime, passes go on for as long as each halves what is left.
    is_thorough: bool,
    passes: u32,
    step: usize,
    bytes: u64,
    time: Duration,
}

impl Pace {
    pub fn new(downtime: Duration, is_thorough: bool) -> Self {
        Self {
            downtime,
            is_thorough,
            passes: 0,
            step: 0,
            bytes: 0,
            time: Duration::ZERO,
        }
    }

    pub fn throttle(&self) -> u32 {
        THROTTLES[self.step]
    }

    /// Takes the bytes and time of a pass, and what the guest changed meanwhile. Returns whether
    /// to make another before stopping the guest.
    pub fn goes_on(&mut self, sent: u64, time: Duration, changed: u64) -> bool {
        self.passes += 1;
        (self.bytes, self.time) = (self.bytes + sent, self.time + time);
        // The first pass can be mostly pages that are left out, and then makes the link look slow.
        let rate = |bytes: u64, time: Duration| bytes as f64 / time.as_secs_f64();
        let rate = rate(self.bytes, self.time).max(rate(sent, time));
        let in_downtime = rate * self.downtime.as_secs_f64();
        if changed <= NEGLIGIBLE || self.passes == MAX_PASSES {
            return false;
        }
        if changed <= in_downtime as u64 {
            return self.is_thorough && changed <= sent / 2;
        }
        if changed > sent / 4 * 3 {
            if self.step + 1 == THROTTLES.len() {
                return false;
            }
            self.step += 1;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = 1048576.0;

    /// Copies 512 MiB at 100 MiB a second. Returns the last pass in MiB, and the throttle.
    fn simulate(dirtied_per_second: f64, is_thorough: bool) -> (f64, u32) {
        let (mut pace, mut pending) = (Pace::new(Duration::from_millis(50), is_thorough), 512.0);
        loop {
            let (sent, seconds) = (pending, pending / 100.0);
            let share = f64::from(100 - pace.throttle()) / 100.0;
            pending = (dirtied_per_second * share * seconds).min(512.0);
            let time = Duration::from_secs_f64(seconds);
            if !pace.goes_on((sent * MIB) as u64, time, (pending * MIB) as u64) {
                return (pending, pace.throttle());
            }
        }
    }

    #[test]
    fn a_guest_is_not_slowed_for_a_pass_that_fits_in_the_downtime() {
        let (ms, changed) = (Duration::from_millis, 400 << 10);
        let mut pace = Pace::new(ms(50), true);
        assert!(pace.goes_on(600 << 10, ms(300), changed));
        assert!(!pace.goes_on(changed, ms(25), changed));
        assert_eq!(pace.throttle(), 0);
    }

    #[test]
    fn only_a_guest_that_outruns_the_link_is_slowed() {
        for (rate, throttle) in [(0.0, 0), (50.0, 0), (120.0, 50), (1000.0, 94)] {
            let (last, found) = simulate(rate, false);
            assert!(last <= 5.0 && found == throttle, "{rate}: {last}, {found}");
        }
        assert_eq!(simulate(1e6, false), (512.0, 99));
        assert!(simulate(20.0, false).0 > 4.0 && simulate(20.0, true).0 <= 0.25);
    }
}
