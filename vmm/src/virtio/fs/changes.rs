//! Tells the guest that a watched file may have changed, by counting up a word of its memory.
//!
//! News of a change can reach the guest through the network, vsock or another file. The count
//! must go up first. So the host's kernel signals both threads that carry such news, before the
//! call that made the change returns.

use std::cell::OnceCell;
use std::mem::{self, MaybeUninit};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{io, ptr};

use vm_memory::VolatileMemory;

use crate::error::os_result;
use crate::memory::{self, Memory};

const NOWHERE: u64 = u64::MAX;

thread_local! {
    static HEARD: OnceCell<Arc<Changes>> = const { OnceCell::new() };
    static THREAD: libc::pid_t = rustix::thread::gettid().as_raw_pid();
}

pub struct Changes {
    memory: Memory,
    address: AtomicU64,
    listener: OnceLock<libc::pid_t>,
    /// The thread that puts the file server's replies in the queue.
    server: AtomicI32,
}

impl Changes {
    pub fn new(memory: &Memory) -> io::Result<Arc<Self>> {
        // SAFETY: all zeros is a valid sigaction, and the handler is async-signal-safe.
        os_result(unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = hear as *const () as usize;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(libc::SIGIO, &action, ptr::null_mut())
        })?;
        Ok(Arc::new(Self {
            memory: memory.clone(),
            address: AtomicU64::new(NOWHERE),
            listener: OnceLock::new(),
            server: AtomicI32::new(0),
        }))
    }

    /// For the thread that carries packets: from now on, a change interrupts it.
    pub fn listen(self: &Arc<Self>) {
        HEARD.with(|heard| drop(heard.set(self.clone())));
        self.listener.get_or_init(|| {
            // SAFETY: the set is initialised.
            unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &signal(), ptr::null_mut()) };
            rustix::thread::gettid().as_raw_pid()
        });
    }

    /// For the file server, before it takes a request. Signals to an earlier thread go unheard, so a
    /// new one counts as a change, after which the guest asks for each watch again.
    pub(super) fn serve_here(&self) {
        let thread = THREAD.with(|&thread| thread);
        if self.server.swap(thread, Ordering::SeqCst) != thread {
            self.count();
        }
    }

    /// For the file server, before each reply. It keeps the signal blocked, since a host's FUSE
    /// file system may fail a call that is interrupted.
    pub(super) fn catch_up(&self) {
        if self.address.load(Ordering::Relaxed) == NOWHERE {
            return;
        }
        // SAFETY: all zeros is a time of no length, and the set is initialised.
        if unsafe { libc::sigtimedwait(&signal(), ptr::null_mut(), &mem::zeroed()) } > 0 {
            self.count();
        }
    }

    /// The threads to signal.
    pub(super) fn audience(&self) -> Option<[libc::pid_t; 2]> {
        Some([*self.listener.get()?, self.server.load(Ordering::SeqCst)])
    }

    /// False if no word of the guest's memory starts there.
    pub(super) fn count_at(&self, address: u64) -> bool {
        let is_word = self.with_word(address, |_| ()).is_some();
        if is_word {
            self.address.store(address, Ordering::SeqCst);
        }
        is_word
    }

    pub(super) fn stop_counting(&self) {
        self.address.store(NOWHERE, Ordering::SeqCst);
    }

    fn count(&self) {
        self.with_word(self.address.load(Ordering::SeqCst), |word| {
            word.fetch_add(1, Ordering::SeqCst);
        });
    }

    fn with_word(&self, address: u64, action: impl FnOnce(&AtomicU32)) -> Option<()> {
        let slice = memory::slice(&self.memory, address, 4)?;
        slice.get_atomic_ref(0).ok().map(action)
    }
}

fn signal() -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGIO);
        set.assume_init()
    }
}

extern "C" fn hear(_: i32) {
    // It fails only while the thread ends.
    let _ = HEARD.try_with(|heard| heard.get().map(|changes| changes.count()));
}
