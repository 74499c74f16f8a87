//! Names a process in a way that survives the reuse of its ID.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since boot.
    start_time: u64,
}

impl Process {
    pub fn find(pid: i32) -> io::Result<Self> {
        // The field lies within the first read, and a start looks at a dozen processes.
        let mut stat = [0; 1024];
        let len = fs::File::open(format!("/proc/{pid}/stat"))?.read(&mut stat)?;
        let start_time = start_time(&String::from_utf8_lossy(&stat[..len]));
        let start_time = start_time.ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { pid, start_time })
    }

    pub fn current() -> io::Result<Self> {
        Self::find(std::process::id() as i32)
    }

    /// A pidfd, unless the process has ended.
    pub fn open(self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()?;
        let same = Self::find(self.pid).ok()? == self;
        (same && !ends_within(&pidfd, Duration::ZERO)).then_some(pidfd)
    }

    pub fn is_alive(self) -> bool {
        self.open().is_some()
    }

    /// It leaves its namespaces first, and its other threads can then take long to free its memory.
    pub fn has_begun_to_end(self) -> bool {
        let is_gone = |error: io::Error| error.kind() == io::ErrorKind::NotFound;
        self.namespace("mnt").is_err_and(is_gone) || !self.is_alive()
    }

    /// Does nothing if the process has ended.
    pub fn signal(self, signal: Signal) -> io::Result<()> {
        match self.open().map(|pidfd| pidfd_send_signal(pidfd, signal)) {
            None | Some(Ok(()) | Err(Errno::SRCH)) => Ok(()),
            Some(Err(error)) => Err(error.into()),
        }
    }

    pub fn ends_within(self, limit: Duration) -> bool {
        self.open().is_none_or(|pidfd| ends_within(&pidfd, limit))
    }

    /// Opens one of the process's namespaces, named as in /proc/PID/ns.
    pub fn namespace(self, name: &str) -> io::Result<fs::File> {
        let file = fs::File::open(format!("/proc/{}/ns/{name}", self.pid))?;
        if !self.is_alive() {
            return Err(Errno::SRCH.into());
        }
        Ok(file)
    }
}

fn ends_within(pidfd: &OwnedFd, limit: Duration) -> bool {
    let limit = Timespec::try_from(limit).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], limit.as_ref())) == Ok(1)
}

fn start_time(stat: &str) -> Option<u64> {
    // The command's name may hold spaces and parentheses.
    let (_, fields) = stat.rsplit_once(") ")?;
    fields.split(' ').nth(19)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_id_is_another_process() {
        let current = Process::current().unwrap();
        let earlier = Process {
            start_time: current.start_time - 1,
            ..current
        };
        assert!(current.is_alive());
        assert!(!earlier.is_alive());
    }

    #[test]
    fn a_zombie_has_ended() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let process = Process::find(child.id() as i32).unwrap();
        assert!(process.ends_within(Duration::from_secs(60)));
        assert!(!process.is_alive());
        child.wait().unwrap();
    }
}
