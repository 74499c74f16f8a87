//! The one way in which the VMM starts a thread.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::{io, ptr, thread};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::error::{During, Error, os_result};
use crate::exit::{Ending, ExitReason};
use crate::seccomp::{Filter, Kind};

const SIGNAL_STACK: usize = 64 << 10;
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
    // The standard library gives threads one only after `main` has begun, and a monitor runs before.
    // Without it, an overflow of the stack could not be reported.
    let stack = Vec::<u8>::with_capacity(SIGNAL_STACK).leak();
    let stack = libc::stack_t {
        ss_sp: stack.as_mut_ptr().cast(),
        ss_flags: 0,
        ss_size: SIGNAL_STACK,
    };
    // SAFETY: the memory is never freed, and nothing else uses it.
    os_result(unsafe { libc::sigaltstack(&stack, ptr::null_mut()) })?;
    if kind == Kind::Files {
        // The file server changes its umask and directory in mid-request.
        // SAFETY: affects only those, and only for this thread.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    }
    Ok(())
}
