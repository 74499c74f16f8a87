//! The first process of a container that has no command, and exists for those that are run in it.

use std::fs;

use crate::{cgroup, sys};

/// A cgroup whose children have limits can hold no process. This leaves the container's free for an
/// engine such as Docker, and later commands follow.
pub fn make_room() {
    let (top, enable) = (cgroup::ROOT, cgroup::enable_controllers);
    // The container may have no cgroups to write to.
    let _ = fs::create_dir(format!("{top}/init"))
        .map(|()| sys::set(format!("{top}/init/cgroup.procs"), 0).and_then(|()| enable()));
}

/// The first process of a namespace gets no signal for which it has no handler.
pub fn run() -> ! {
    // SAFETY: this is a forked child with one thread, which uses no descriptor again. Linux reaps
    // the children of a process that ignores SIGCHLD.
    unsafe {
        for signal in super::ENDING_SIGNALS {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        libc::syscall(libc::SYS_close_range, 0, i32::MAX, 0);
        loop {
            libc::pause();
        }
    }
}
