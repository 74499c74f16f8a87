//! Follows the host's wall clock.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_settime};

use crate::sys::check;

/// A smaller error is slewed away, as NTP does, so that the time does not go backwards for it.
const LARGEST_SLEW: Duration = Duration::from_millis(128);

/// `now` is the time since the Unix epoch.
pub fn set(now: Duration) -> Result<()> {
    let set = || {
        slew(0)?;
        anyhow::Ok(clock_settime(ClockId::Realtime, now.try_into()?)?)
    };
    set().context("set the clock")
}

pub fn correct(now: Duration) -> Result<()> {
    let own = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    if now.abs_diff(own) > LARGEST_SLEW {
        return set(now);
    }
    slew(now.as_micros() as i64 - own.as_micros() as i64).context("adjust the clock")
}

pub fn step(microseconds: i64) -> Result<()> {
    const SECOND: i64 = 1_000_000;
    let stepped = adjust(|request| {
        request.modes = libc::ADJ_SETOFFSET;
        request.time.tv_sec = microseconds.div_euclid(SECOND);
        request.time.tv_usec = microseconds.rem_euclid(SECOND);
    });
    stepped.context("step the clock")
}

/// Replaces any adjustment that is under way.
fn slew(microseconds: i64) -> std::io::Result<()> {
    adjust(|request| (request.modes, request.offset) = (libc::ADJ_OFFSET_SINGLESHOT, microseconds))
}

fn adjust(fill: impl FnOnce(&mut libc::timex)) -> std::io::Result<()> {
    // SAFETY: all zeros is a timex, and the call reads and writes only that.
    unsafe {
        let mut request: libc::timex = std::mem::zeroed();
        fill(&mut request);
        check(libc::adjtimex(&mut request)).map(drop)
    }
}
