//! The one way in which the VMM starts a thread.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::{io, ptr, thread};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::error::{During, Error, os_result};
use crate::exit::{Ending, ExitReason};
use crate::seccomp::{Filter, Kind};

const FAULTS: [i32; 6] = [
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// Starts threads of one kind.
pub struct Spawner {
    kind: Kind,
    filter: Arc<Filter>,
    ending: Arc<Ending>,
}

impl Spawner {
    pub fn new(kind: Kind, ending: &Arc<Ending>) -> Result<Self, Error> {
        Ok(Self {
            kind,
            filter: Arc::new(Filter::new(&kind.allowlist())?),
            ending: ending.clone(),
        })
    }

    /// Returns once the thread is under its seccomp filter. If `work` panics,
    /// the VM ends.
    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        let (kind, filter, ending) = (self.kind, self.filter.clone(), self.ending.clone());
        let failure = ExitReason::Failed(format!("a bug in the VMM's {name} thread"));
        let (report, outcome) = mpsc::channel();
        let body = move || {
            let confined = prepare(kind)
                .during("prepare a thread")
                .and_then(|()| filter.install());
            let proceed = confined.is_ok();
            // The caller waits for it.
            let _ = report.send(confined);
            if proceed && catch_unwind(AssertUnwindSafe(work)).is_err() {
                ending.begin(failure);
                ending.complete();
            }
        };
        thread::Builder::new()
            .name(name.into())
            .spawn(body)
            .during("start a thread")?;
        outcome
            .recv()
            .map_err(io::Error::other)
            .during("start a thread")?
    }
}

/// All but those of faults, whose handlers would otherwise be skipped.
pub fn block_signals() {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: sigfillset initialises the set before the other calls use it.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        for fault in FAULTS {
            libc::sigdelset(signals.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, signals.as_ptr(), ptr::null_mut());
    }
}

fn prepare(kind: Kind) -> io::Result<()> {
    block_signals();
    if kind == Kind::Files {
        // The file server changes its umask and directory in mid-request.
        // SAFETY: affects only those, and only for this thread.
        os_result(unsafe { libc::unshare(libc::CLONE_FS) })?;
    }
    Ok(())
}

/// A panic ends the VM, and the threads that clean up still need their locks.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn event() -> io::Result<EventFd> {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)
}

pub fn ring(event: &EventFd) {
    // It fails only once it has been rung 2^64 times.
    let _ = event.write(1);
}
