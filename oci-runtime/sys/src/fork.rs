//! Child processes that go on running this program.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, WaitStatus, waitpid};
use rustix::thread::UnshareFlags;

use crate::checked;
use crate::signals::Name;

/// The status of a helper that failed, as opposed to one that reports a container's.
pub const FAILED: u8 = 255;
/// The libc crate has it as an `int`, which it overflows.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Runs `child` in a new process, which exits with its result. It gets the new `namespaces`. The
/// parent drops `child`, and so closes the descriptors that were moved into it.
///
/// This fails in a process that has several threads, so only helpers call it.
pub fn fork(namespaces: UnshareFlags, child: impl FnOnce() -> u8) -> io::Result<Pid> {
    fork_into(None, namespaces, child)
}

/// The same, in the directory of a v2 cgroup. To move a process there later can take a grace period
/// of the kernel, which is some 10 ms.
pub fn fork_into(
    cgroup: Option<File>,
    namespaces: UnshareFlags,
    child: impl FnOnce() -> u8,
) -> io::Result<Pid> {
    // The directory has two links, and one for each thread.
    if fs::metadata("/proc/self/task")?.nlink() != 3 {
        return Err(io::Error::other("the calling process has several threads"));
    }
    // unshare(2) would let a process give a new PID namespace to only one of its children.
    let (flags, signal) = (u64::from(namespaces.bits()), libc::SIGCHLD as u64);
    // SAFETY: without a stack, clone is fork. This is the only thread, so the child inherits no lock
    // that another one holds. Its pthread_t keeps the parent's thread ID, and nothing here uses it.
    let pid = checked(unsafe {
        match &cgroup {
            // Some seccomp profiles refuse clone3, so it is called only where it is needed.
            None => libc::syscall(
                libc::SYS_clone,
                flags | signal,
                0usize,
                0usize,
                0usize,
                0usize,
            ),
            Some(dir) => {
                let arguments = libc::clone_args {
                    flags: flags | CLONE_INTO_CGROUP,
                    exit_signal: signal,
                    cgroup: dir.as_raw_fd() as u64,
                    ..std::mem::zeroed()
                };
                libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
            }
        }
    })?;
    drop(cgroup);
    match Pid::from_raw(pid as i32) {
        Some(pid) => Ok(pid),
        None => exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(FAILED)),
    }
}

/// Ends the process without running the destructors and exit handlers of its parent.
pub fn exit(status: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Waits for a child, and returns its exit status. An end by a signal is an error that names it.
pub fn wait(child: Pid) -> io::Result<u8> {
    let ended = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    match ended.and_then(|(_, status)| status.terminating_signal()) {
        Some(signal) => Err(io::Error::other(format!(
            "it was killed by {}",
            Name(signal)
        ))),
        None => Ok(ended.map_or(FAILED, |(_, status)| shell_status(status))),
    }
}

/// Names a helper for `ps`, and takes it out of its caller's session.
pub fn detach_as(name: &CStr) {
    // Neither fails in a new process.
    let _ = rustix::thread::set_name(name);
    let _ = rustix::process::setsid();
}

pub fn shell_status(status: WaitStatus) -> u8 {
    let signalled = status.terminating_signal().map(|signal| 128 + signal);
    status
        .exit_status()
        .or(signalled)
        .map_or(FAILED, |status| status as u8)
}

/// Points descriptors 0 and 1 at /dev/null, and 2 at `stderr` or /dev/null. Closes all others
/// but `keep`.
///
/// # Safety
///
/// Nothing that owns another descriptor may be used or dropped afterwards. That holds in a new
/// helper, and in a child of [`fork`] for all that was not moved into it.
pub unsafe fn keep_only(keep: &[BorrowedFd], stderr: Option<BorrowedFd>) -> io::Result<()> {
    // A device rule of a parent cgroup can forbid this.
    let named = |error: io::Error| io::Error::new(error.kind(), format!("/dev/null: {error}"));
    let null = File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
        .map_err(named)?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    match stderr {
        Some(stderr) => rustix::stdio::dup2_stderr(stderr)?,
        None => rustix::stdio::dup2_stderr(&null)?,
    }
    drop(null);

    let mut keep: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if kept > first {
            // SAFETY: the caller has given these descriptors up.
            unsafe { close_range(first, kept - 1) }?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// # Safety
///
/// Nothing that owns one of these descriptors may be used or dropped afterwards.
pub unsafe fn close_range(first: u32, last: u32) -> io::Result<()> {
    // SAFETY: the caller has given them up.
    checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) }).map(drop)
}
