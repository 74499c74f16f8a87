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

/// Starts threads of one kind, each with a name and its work, and returns once all are under their
/// seccomp filter. If one panics, the VM ends.
pub fn spawn<W: FnOnce() + Send + 'static>(
    kind: Kind,
    ending: &Arc<Ending>,
    threads: impl IntoIterator<Item = (String, W)>,
) -> Result<(), Error> {
    let mut others = Vec::from_iter(threads);
    let Some(last) = others.pop() else {
        return Ok(());
    };
    let launch = |filter: Filter| Launch {
        kind,
        filter: filter.into(),
        ending: ending.clone(),
    };
    if others.is_empty() {
        return launch(Filter::new(&kind.allowlist())?).start(last, || Ok(()));
    }
    // The kernel compiles a filter for each thread that installs it, but not for one that inherits it.
    let [inherited, own] = Filter::in_two_steps(&kind.allowlist())?;
    let launch = launch(own);
    launch.clone().start(last, move || {
        inherited.install()?;
        let start = |thread| launch.clone().start(thread, || Ok(()));
        others.into_iter().try_for_each(start)
    })
}

#[derive(Clone)]
struct Launch {
    kind: Kind,
    filter: Arc<Filter>,
    ending: Arc<Ending>,
}

impl Launch {
    /// The new thread runs `first` before it installs the filter.
    fn start(
        self,
        (name, work): (String, impl FnOnce() + Send + 'static),
        first: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let failure = ExitReason::Failed(format!("a bug in the VMM's {name} thread"));
        let (report, outcome) = mpsc::sync_channel(1);
        let body = move || {
            let confined = prepare(self.kind)
                .during("prepare a thread")
                .and_then(|()| first())
                .and_then(|()| self.filter.install());
            let proceed = confined.is_ok();
            // The caller waits for it.
            let _ = report.send(confined);
            if proceed && catch_unwind(AssertUnwindSafe(work)).is_err() {
                self.ending.begin(failure);
                self.ending.complete();
            }
        };
        thread::Builder::new()
            .name(name)
            .spawn(body)
            .during("start a thread")?;
        outcome
            .recv()
            .map_err(io::Error::other)
            .during("start a thread")?
    }
}

/// All but those of faults, whose handlers would otherwise be skipped.
fn block_signals() {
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
    if matches!(kind, Kind::Files | Kind::VcpuWithFiles) {
        // The file server changes its umask and directory in mid-request.
        // SAFETY: affects only those, and only for this thread.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    }
    Ok(())
}

#[test]
fn a_pause_gives_up_on_a_thread_that_does_not_come_out() {
    use std::sync::Barrier;
    use std::time::Duration;

    use crate::pause_gate::{DRAIN_LIMIT, PauseGate};

    let (gate, step) = (PauseGate::default(), Barrier::new(2));
    gate.open();
    thread::scope(|scope| {
        scope.spawn(|| {
            block_signals();
            gate.turn(|| (0..2).for_each(|_| _ = step.wait()))
        });
        step.wait();
        let has_closed = gate.close(Duration::from_millis(1));
        step.wait();
        assert!(!has_closed && gate.close(DRAIN_LIMIT));
    });
}
