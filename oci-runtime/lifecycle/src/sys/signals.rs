//! Receives signals synchronously, to pass them on.

use std::mem::MaybeUninit;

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
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), std::ptr::null_mut());
        Blocked(all.assume_init())
    }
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
                return Received {
                    signal,
                    // SAFETY: the call succeeded, so it filled `info`.
                    from_process: unsafe { info.assume_init_ref() }.si_code <= 0,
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
