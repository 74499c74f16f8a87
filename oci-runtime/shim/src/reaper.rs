//! Collects the exit status of every proxy, and of all orphans.
//!
//! The library waits for the helpers and hooks that it starts, on the threads that call it. Orphans
//! pass to the main thread, so that one can wait for all of its own children and take none of those.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use containerd_shim::protos::protobuf::MessageField;
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub status: u32,
    time: SystemTime,
}

impl Exit {
    fn now(status: i32) -> Self {
        let (status, time) = (status as u32, SystemTime::now());
        Self { status, time }
    }

    pub fn killed() -> Self {
        Self::now(128 + libc::SIGKILL)
    }

    pub fn timestamp(&self) -> MessageField<Timestamp> {
        Some(self.time.into()).into()
    }
}

#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<Children>>);

#[derive(Default)]
struct Children {
    awaited: HashMap<i32, oneshot::Sender<Exit>>,
    /// A process can end before the library has returned its ID.
    unclaimed: HashMap<i32, Exit>,
    births: usize,
}

/// While one exists, no exit is forgotten.
pub struct Birth(Reaper);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let (mut signals, reaper) = (signal(SignalKind::child())?, Self::default());
        let own = reaper.clone();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                own.reap();
            }
        });
        Ok(reaper)
    }

    fn children(&self) -> MutexGuard<'_, Children> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn reap(&self) {
        let mut children = self.children();
        // The proxy of an `exec` is the child of another thread.
        let awaited: Vec<_> = children
            .awaited
            .keys()
            .filter_map(|&pid| Pid::from_raw(pid))
            .collect();
        let wait_for = |pid| process::waitpid(Some(pid), WaitOptions::NOHANG).ok()?;
        let own = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WNOTHREAD as u32);
        let orphans = std::iter::from_fn(|| process::wait(own).ok()?);
        for (pid, status) in awaited.into_iter().filter_map(wait_for).chain(orphans) {
            let signalled = status.terminating_signal().map(|signal| 128 + signal);
            let exit = Exit::now(status.exit_status().or(signalled).unwrap_or(255));
            match children.awaited.remove(&pid.as_raw_pid()) {
                Some(waiter) => drop(waiter.send(exit)),
                None if children.births > 0 => {
                    children.unclaimed.insert(pid.as_raw_pid(), exit);
                }
                None => {}
            }
        }
    }

    pub fn expect_birth(&self) -> Birth {
        self.children().births += 1;
        Birth(self.clone())
    }

    /// False if it has been reaped, and so its ID may be another's.
    pub fn signal(&self, pid: i32, signal: Signal) -> bool {
        let children = self.children();
        let pid = Pid::from_raw(pid).filter(|_| children.awaited.contains_key(&pid));
        pid.is_some_and(|pid| process::kill_process(pid, signal).is_ok())
    }
}

impl Birth {
    pub fn claim(self, pid: i32) -> oneshot::Receiver<Exit> {
        let (waiter, exit) = oneshot::channel();
        let mut children = self.0.children();
        match children.unclaimed.remove(&pid) {
            Some(early) => drop(waiter.send(early)),
            None => drop(children.awaited.insert(pid, waiter)),
        }
        drop(children);
        // Its SIGCHLD may have come before it was awaited.
        self.0.reap();
        exit
    }
}

impl Drop for Birth {
    fn drop(&mut self) {
        let mut children = self.0.children();
        children.births -= 1;
        if children.births == 0 {
            children.unclaimed.clear();
        }
    }
}
