//! Gets every write to the host. Only shared mappings leave any behind, and a sync makes the host
//! flush whole file systems, so it is skipped when no page is waiting.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use super::OnProgress;
use crate::cgroup::counter;
use crate::sys;

const REPORT_PERIOD: Duration = Duration::from_millis(100);

pub fn write_back() {
    if unwritten_pages() > 0 {
        rustix::fs::sync();
    }
}

/// Returns as soon as no page is waiting, though the sync may be held up by an idle volume.
pub fn write_back_with_progress(on_progress: OnProgress) -> Result<()> {
    if unwritten_pages() == 0 {
        return Ok(());
    }
    let (syncing, synced) = channel::<()>();
    let sync = move || {
        rustix::fs::sync();
        drop(syncing);
    };
    let spawned = thread::Builder::new().stack_size(64 << 10).spawn(sync);
    spawned.context("start a thread")?;
    while synced.recv_timeout(REPORT_PERIOD) == Err(RecvTimeoutError::Timeout) {
        match unwritten_pages() {
            0 => break,
            pages => on_progress(pages)?,
        }
    }
    Ok(())
}

/// The largest number if it cannot be told.
fn unwritten_pages() -> u64 {
    let exact = sys::set("/proc/sys/vm/stat_refresh", 1).ok();
    let vmstat = exact.and_then(|()| fs::read_to_string("/proc/vmstat").ok());
    let keys = ["nr_dirty", "nr_writeback", "nr_writeback_temp"];
    vmstat.map_or(u64::MAX, |text| {
        keys.iter().map(|key| counter(&text, key)).sum()
    })
}
