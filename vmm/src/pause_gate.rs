//! Keeps the vCPUs out of the guest: until told otherwise, for a moment, or for good.

use std::mem::MaybeUninit;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{process, ptr};

use crate::sync::lock;

/// How long a pause waits for the disk.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// Brings a vCPU out of the guest.
pub fn kick_signal() -> i32 {
    libc::SIGRTMIN()
}

/// It starts out applied.
#[derive(Default)]
pub struct PauseGate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    released: bool,
    stalled_until: Option<Instant>,
    ended: bool,
    /// The threads that are in the guest, or on their way in or out.
    running: Vec<libc::pid_t>,
}

impl PauseGate {
    /// For a vCPU's thread: waits for its turn, and calls `run`, which must return once it is
    /// kicked. False if the VM has ended.
    pub fn turn(&self, run: impl FnOnce()) -> bool {
        let thread = rustix::thread::gettid().as_raw_pid();
        let mut state = lock(&self.state);
        loop {
            let stall = state
                .stalled_until
                .and_then(|end| end.checked_duration_since(Instant::now()));
            let limit = match (state.ended, state.released, stall) {
                (true, ..) => return false,
                (_, true, None) => break,
                (_, true, Some(stall)) => stall,
                (_, false, _) => Duration::MAX,
            };
            let woken = self.changed.wait_timeout(state, limit);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.running.push(thread);
        drop(state);
        run();
        lock(&self.state).running.retain(|&other| other != thread);
        self.changed.notify_all();
        forget_kicks();
        true
    }

    /// Returns once no vCPU runs. False if one has not come out within `limit`.
    pub fn close(&self, limit: Duration) -> bool {
        self.change(|state| state.released = false);
        let busy = |state: &mut State| !state.running.is_empty() && !state.ended;
        let woken = (self.changed).wait_timeout_while(lock(&self.state), limit, busy);
        !woken.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub fn open(&self) {
        lock(&self.state).released = true;
        self.changed.notify_all();
    }

    pub fn stall(&self, time: Duration) {
        self.change(|state| state.stalled_until = Instant::now().checked_add(time));
    }

    pub fn end(&self) {
        self.change(|state| state.ended = true);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        for &thread in &state.running {
            // SAFETY: sends a signal within this process, to a thread that blocks it.
            unsafe { libc::syscall(libc::SYS_tgkill, process::id(), thread, kick_signal()) };
        }
        self.changed.notify_all();
    }
}

/// A kick is never delivered, so it would stay pending and end each later KVM_RUN.
fn forget_kicks() {
    let (mut kicks, at_once) = (
        MaybeUninit::uninit(),
        libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        },
    );
    // SAFETY: sigemptyset initialises the set before the other calls use it.
    unsafe {
        libc::sigemptyset(kicks.as_mut_ptr());
        libc::sigaddset(kicks.as_mut_ptr(), kick_signal());
        while libc::sigtimedwait(kicks.as_ptr(), ptr::null_mut(), &at_once) > 0 {}
    }
}
