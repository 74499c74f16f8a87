//! Keeps the guest's view of the host's files true, when the VM is ended, saved or restored.

mod mapped;
mod write_back;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};

pub use self::mapped::MappedFiles;
pub use self::write_back::{write_back, write_back_with_progress};
use crate::sys;

/// Hears how much of a task is left. An error means that nobody waits for it any more.
pub type OnProgress<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// Closes the files that X-LibOS keeps open for speed: a copy of the VM would not hear of changes to
/// them. A kernel without the parameter keeps none.
pub fn close_kept() -> Result<()> {
    set_parameter("pause_keeping", 1).context("close the files that are kept open")
}

/// A kernel without the parameter leaves it to the host.
pub fn fit_limit(excess: i64) -> Result<()> {
    set_parameter("host_excess", excess).context("fit the host's memory limit")
}

fn set_parameter(name: &str, value: i64) -> std::io::Result<()> {
    let path = format!("/sys/module/fuse/parameters/{name}");
    match fs::write(path, value.to_string()) {
        // Without the file, this is an attempt to create one in sysfs.
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(()),
        written => written,
    }
}

/// Forgets the names, attributes and contents that are only cached, for these frozen processes.
pub fn drop_cached(pids: &[i32]) -> Result<()> {
    // What is open stays in the cache of inodes, with its old size.
    for process in pids.iter().filter_map(|&pid| live_thread(pid)) {
        let descriptors = fs::read_dir(process.0.join("fd")).into_iter().flatten();
        for descriptor in descriptors.flatten() {
            // A process that goes on to use it gets the error itself.
            let _ = status_on_host(&descriptor.path());
        }
    }
    // 4 keeps this out of the kernel's log.
    ["4", "3"]
        .iter()
        .try_for_each(|what| sys::set("/proc/sys/vm/drop_caches", what))
}

fn status_on_host(path: &Path) -> rustix::io::Result<Statx> {
    statx(
        CWD,
        path,
        AtFlags::STATX_FORCE_SYNC,
        StatxFlags::BASIC_STATS,
    )
}

/// A directory of /proc that shows the process, and the text of its `maps`. The first thread's
/// shows nothing once that thread has ended.
fn live_thread(pid: i32) -> Option<(PathBuf, Vec<u8>)> {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    threads.find_map(|thread| {
        let directory = Path::new("/proc").join(thread.file_name());
        let maps = fs::read(directory.join("maps")).ok()?;
        (!maps.is_empty()).then_some((directory, maps))
    })
}
