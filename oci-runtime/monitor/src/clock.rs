//! Keeps guests' wall clocks with the host's, through steps, suspends and NTP's corrections.
//!
//! A guest's clock runs as the host's raw clock does. So the host can tell when a guest needs to
//! hear from it, and an idle guest is not woken otherwise.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use runxc_error::{Context, Result};
use runxc_protocol::Request;
use rustix::io::Errno;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};

use crate::{Client, call};

const TOLERANCE: Duration = Duration::from_millis(5);
/// A slewed clock raises no event, so it is looked at this often.
const PERIOD: Duration = Duration::from_secs(30);
/// A guest that took longer to answer may have been given a time that was no longer true.
const PROMPT: Duration = Duration::from_millis(100);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// `vms` gives those that are running, whose clocks were right when they started.
pub fn follow(vms: impl Fn() -> Vec<Arc<Client>> + Send + 'static) -> Result<()> {
    let timer = timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::CLOEXEC);
    let timer = timer.context("cannot watch the clock")?;
    let mut told = Some(offset());
    let follow = move || {
        let mut was_late = false;
        while wait(&timer, told).is_ok() {
            let now = offset();
            if told.is_none_or(|told| is_off(told, now)) {
                let late = vms().iter().filter(|vm| !tell(vm)).count() > 0;
                // Once more, so that a guest which is always slow is not asked for ever.
                was_late = late && !was_late;
                told = (!was_late).then_some(now);
            }
        }
    };
    let builder = thread::Builder::new().name("clock".into());
    let spawned = builder.spawn(follow);
    spawned.map(drop).context("cannot start a thread")
}

/// Of the wall clock from the raw one, in nanoseconds.
fn offset() -> i128 {
    let [wall, raw] = [ClockId::Realtime, ClockId::MonotonicRaw].map(clock_gettime);
    i128::from(wall.tv_sec - raw.tv_sec) * 1_000_000_000 + i128::from(wall.tv_nsec - raw.tv_nsec)
}

fn is_off(told: i128, now: i128) -> bool {
    told.abs_diff(now) > TOLERANCE.as_nanos()
}

/// Returns after a period, or once the clock is set.
fn wait(timer: &OwnedFd, told: Option<i128>) -> io::Result<()> {
    let mut end = clock_gettime(ClockId::Realtime);
    end.tv_sec += PERIOD.as_secs() as i64;
    let once = Itimerspec {
        it_interval: Timespec::default(),
        it_value: end,
    };
    let flags = TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET;
    let waited = timerfd_settime(timer, flags, &once).and_then(|_| match told {
        // It was set before the timer was.
        Some(told) if is_off(told, offset()) => Ok(0),
        _ => rustix::io::read(timer, &mut [0; 8]),
    });
    match waited {
        Ok(_) | Err(Errno::CANCELED | Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Says whether the guest heard it promptly.
fn tell(vm: &Client) -> bool {
    vm.guest(ANSWER_LIMIT).is_ok_and(|mut connection| {
        let start = Instant::now();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        call(&mut connection, &Request::SetClock(now)).is_ok() && start.elapsed() < PROMPT
    })
}
