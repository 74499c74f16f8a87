//! Frees the page cache that has not been used for a while, which the balloon then gives back.
//!
//! The host caches the same files, so reading one again costs a request but no disk access.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result};

use crate::{cgroup, sys};

/// This is the only timer of an idle guest-init.
const PERIOD: Duration = Duration::from_secs(120);
/// A VM that used less CPU time in a period counts as idle.
const IDLE: Duration = Duration::from_millis(120);
/// Less would hardly free a block that is large enough to report.
const WORTHWHILE: u64 = 4 << 20;
const PAGE: u64 = 4096;

/// Bytes of cache that came with a snapshot. Its clones share them, so freeing them gains nothing.
static SHARED: AtomicU64 = AtomicU64::new(0);
/// The same for the last snapshot that was taken. Measured beforehand, it costs its clones nothing.
static SAVED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Default)]
struct Usage {
    cpu: Duration,
    /// In bytes, like the next.
    unmapped: u64,
    inactive: u64,
}

#[derive(Debug, PartialEq)]
enum Unused {
    Nothing,
    /// This many bytes, at the end of the inactive list.
    Oldest(u64),
    AllUnmapped,
}

pub fn start_ageing() -> Result<()> {
    let age = || {
        let mut before = Usage::default();
        loop {
            thread::sleep(PERIOD);
            let freed = free_unused(before).map(|left| before = left);
            sys::log_failure("free unused page cache", freed);
        }
    };
    let spawned = thread::Builder::new().stack_size(64 << 10).spawn(age);
    spawned.map(drop).context("start a thread")
}

/// The balloon reports only large blocks, so the free pages are gathered too.
pub fn free_all() -> Result<()> {
    sys::set("/proc/sys/vm/drop_caches", 3)?;
    sys::set("/proc/sys/vm/compact_memory", 1)
}

pub fn note_snapshot() -> io::Result<()> {
    Usage::of_memory().map(|usage| SAVED.store(usage.unmapped, Relaxed))
}

pub fn note_restore() {
    SHARED.store(SAVED.load(Relaxed), Relaxed);
}

/// Returns what is left.
fn free_unused(before: Usage) -> io::Result<Usage> {
    let now = Usage::now()?;
    let shared = SHARED.fetch_min(now.unmapped, Relaxed);
    let freed = match unused(before, now, shared) {
        Unused::Nothing => return Ok(now),
        Unused::Oldest(bytes) => fs::write(
            format!("{}/memory.reclaim", cgroup::ROOT),
            bytes.to_string(),
        ),
        Unused::AllUnmapped => fs::write("/proc/sys/vm/drop_caches", "1"),
    };
    match freed {
        // Linux found less to free than it was asked for.
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Usage::now(),
    }
}

fn unused(before: Usage, now: Usage, shared: u64) -> Unused {
    let own = now.unmapped.saturating_sub(shared);
    let old = before.inactive.min(now.inactive).min(own);
    if own >= WORTHWHILE && now.cpu.abs_diff(before.cpu) < IDLE {
        Unused::AllUnmapped
    } else if old >= WORTHWHILE {
        Unused::Oldest(old)
    } else {
        Unused::Nothing
    }
}

impl Usage {
    fn now() -> io::Result<Self> {
        Ok(Self {
            cpu: cgroup::cpu_time_of_all()?,
            ..Self::of_memory()?
        })
    }

    fn of_memory() -> io::Result<Self> {
        let counters = fs::read_to_string("/proc/vmstat")?;
        let bytes = |name| cgroup::counter(&counters, name) * PAGE;
        let inactive = bytes("nr_inactive_file");
        Ok(Self {
            cpu: Duration::ZERO,
            unmapped: (inactive + bytes("nr_active_file")).saturating_sub(bytes("nr_mapped")),
            inactive,
        })
    }
}

#[test]
fn only_cache_that_has_lain_for_a_period_is_unused() {
    let usage = |cpu_ms, unmapped_mib: u64, inactive_mib: u64| Usage {
        cpu: Duration::from_millis(cpu_ms),
        unmapped: unmapped_mib << 20,
        inactive: inactive_mib << 20,
    };
    let before = usage(1000, 50, 20);
    for (now, shared_mib, expected) in [
        (usage(1010, 50, 20), 0, Unused::AllUnmapped),
        (usage(1010, 3, 3), 0, Unused::Nothing),
        (usage(1010, 50, 20), 48, Unused::Nothing),
        (usage(9000, 90, 60), 0, Unused::Oldest(20 << 20)),
        (usage(9000, 50, 1), 0, Unused::Nothing),
    ] {
        assert_eq!(unused(before, now, shared_mib << 20), expected);
    }
}
