//! Receives signals synchronously, to pass them on.

use std::fmt;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};

/// Those that a crash raises. SIGSYS is the VMM's to report.
pub const FAULTS: [(i32, &str); 5] = [
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGSEGV, "SIGSEGV"),
];

static HANDLES_FAULTS: AtomicBool = AtomicBool::new(false);

/// Shows a signal, without allocating.
pub struct Name(pub i32);

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut known = FAULTS.into_iter().chain([(libc::SIGKILL, "SIGKILL")]);
        match known.find(|&(signal, _)| signal == self.0) {
            Some((_, name)) => f.write_str(name),
            None => write!(f, "signal {}", self.0),
        }
    }
}

/// Proof that every signal is blocked, in this thread and those that it starts.
pub struct Blocked(libc::sigset_t);

pub struct Received {
    pub signal: i32,
    /// Whether a process sent it, as opposed to the kernel.
    pub from_process: bool,
}

pub fn block_all() -> Blocked {
    let mut all = MaybeUninit::uninit();
    // SAFETY: sigfillset initialises the set, and neither call fails with these arguments.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        let mut mask = all.assume_init();
        if HANDLES_FAULTS.load(Ordering::Relaxed) {
            for (fault, _) in FAULTS {
                libc::sigdelset(&mut mask, fault);
            }
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
        Blocked(all.assume_init())
    }
}

/// Has [`block_all`] leave out the [`FAULTS`], as a blocked fault would skip its handler. That
/// handler must [`requeue`] one that another process has sent.
pub fn handle_faults() {
    HANDLES_FAULTS.store(true, Ordering::Relaxed);
}

pub fn is_from_another_process(info: &libc::siginfo_t) -> bool {
    // SAFETY: a signal with such a code has its sender's ID.
    info.si_code <= 0 && unsafe { info.si_pid() } != std::process::id() as i32
}

/// Has [`Blocked::next`] return a signal that a handler has taken.
pub fn requeue(signal: i32) {
    let sival_ptr = std::ptr::without_provenance_mut(signal as usize);
    // SAFETY: sends a blocked signal to this process, with a number in place of a pointer.
    unsafe { libc::sigqueue(libc::getpid(), libc::SIGRTMAX(), libc::sigval { sival_ptr }) };
}

/// Undoes [`block_all`], and any mask that the process inherited.
pub fn unblock_all() {
    let mut none = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set, and neither call fails with these arguments.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
    }
}

impl Blocked {
    pub fn next(&self) -> Received {
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        loop {
            // SAFETY: the set is initialised, and `info` is writable.
            let signal = unsafe { libc::sigwaitinfo(&self.0, info.as_mut_ptr()) };
            if signal > 0 {
                // SAFETY: the call succeeded, so it filled `info`.
                let info = unsafe { info.assume_init_ref() };
                let is_requeued = info.si_code == libc::SI_QUEUE && !is_from_another_process(info);
                return Received {
                    signal: match is_requeued {
                        // SAFETY: a queued signal has a value.
                        true => unsafe { info.si_value() }.sival_ptr.addr() as i32,
                        false => signal,
                    },
                    from_process: info.si_code <= 0,
                };
            }
        }
    }
}

/// Any signal that the C library does not keep for itself.
pub fn from_number(number: i32) -> Option<rustix::process::Signal> {
    let usable =
        (1..32).contains(&number) || (libc::SIGRTMIN()..=libc::SIGRTMAX()).contains(&number);
    // SAFETY: the number is a valid signal, and not one of those reserved below SIGRTMIN.
    usable.then(|| unsafe { rustix::process::Signal::from_raw_unchecked(number) })
}
