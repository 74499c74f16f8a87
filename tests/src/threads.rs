//! Finds another process's threads, and stops them.

use std::{fs, ptr};

/// The ID of the process's thread with this name.
pub fn thread_of(pid: u32, name: &str) -> u32 {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let is_it = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm"))
            .unwrap()
            .trim()
            == name
    };
    let thread = threads.find(is_it).expect(name).file_name();
    thread.to_str().unwrap().parse().unwrap()
}

/// A thread that stands still under ptrace until this is dropped.
pub struct HeldThread(pub libc::pid_t);

impl HeldThread {
    pub fn new(thread: u32) -> Self {
        let (thread, none) = (thread as libc::pid_t, ptr::null_mut::<libc::c_void>());
        // SAFETY: none of these is given any memory.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, none, none), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, none, none), 0);
            assert_eq!(libc::waitpid(thread, ptr::null_mut(), libc::__WALL), thread);
        }
        Self(thread)
    }
}

impl Drop for HeldThread {
    fn drop(&mut self) {
        let none = ptr::null_mut::<libc::c_void>();
        // SAFETY: neither is given any memory.
        unsafe {
            if libc::ptrace(libc::PTRACE_DETACH, self.0, none, none) != 0 {
                // It has been killed, and its process cannot end until its tracer has seen that.
                libc::waitpid(self.0, ptr::null_mut(), libc::__WALL);
            }
        }
    }
}
