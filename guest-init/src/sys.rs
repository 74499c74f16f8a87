//! Small helpers around system calls.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use runxc_protocol::{Failure, Message, send};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::retry_on_intr;

/// Turns the result of a libc call into an error if it is negative.
pub fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        ..0 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Exits without running destructors or flushing anything, as a forked child must.
pub fn exit(status: i32) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Writes a value to an existing file of /proc or /sys.
pub fn set(path: impl AsRef<Path>, value: impl Display) -> Result<()> {
    let (path, value) = (path.as_ref(), value.to_string());
    std::fs::File::options()
        .write(true)
        .open(path)
        .and_then(|mut file| file.write_all(value.as_bytes()))
        .with_context(|| format!("write {value:?} to {}", path.display()))
}

/// Waits for events on one descriptor. Returns false if the time ran out.
pub fn wait_for(fd: BorrowedFd, events: PollFlags, limit: Option<Duration>) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(&fd.as_fd(), events)], limit)? > 0)
}

pub fn poll(fds: &mut [PollFd], limit: Option<Duration>) -> io::Result<usize> {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    Ok(retry_on_intr(|| rustix::event::poll(fds, limit.as_ref()))?)
}

/// A panic ends the VM, so no lock is ever seen poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An error and its causes on one line, with system errors spelled as runc spells them: engines
/// choose an exit status by matching on that text.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| {
        let text = cause.to_string();
        match text.split_once(" (os error ") {
            Some((reason, _)) => reason.to_lowercase(),
            None => text,
        }
    });
    causes.collect::<Vec<_>>().join(": ")
}

/// For a step whose failure leaves something behind, but must not stop the rest.
pub fn log_failure(action: &str, result: Result<(), impl Display>) {
    if let Err(error) = result {
        crate::log(&format!("cannot {action}: {error}"));
    }
}

pub fn failure(error: &anyhow::Error) -> Failure {
    Failure::new(describe(error))
}

/// Sends the last message of a connection.
pub fn reply(connection: &mut impl Write, message: &impl Message) {
    match send(connection, message) {
        // The host has stopped waiting for it.
        Ok(()) | Err(runxc_protocol::Error::Io(_)) => {}
        Err(error) => crate::log(&format!("cannot answer the host: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_errors_are_spelled_as_in_runc() {
        let error = anyhow::Error::from(rustix::io::Errno::NOENT).context("stat /Bin");
        assert_eq!(describe(&error), "stat /Bin: no such file or directory");
    }
}
