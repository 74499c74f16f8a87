//! ID-mapped mounts.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::checked;
use crate::mount::{self, Depth};

/// A user namespace without a process.
pub struct IdMap(File);

impl IdMap {
    /// Each is the text of a /proc/PID/uid_map. The caller may have several threads.
    pub fn new(uids: &str, gids: &str) -> io::Result<Self> {
        // Without a signal at its end, no wait of the caller's for any child takes it.
        // SAFETY: without a stack, clone is fork. The child only makes system calls.
        let pid = checked(unsafe {
            libc::syscall(
                libc::SYS_clone,
                libc::CLONE_NEWUSER,
                0usize,
                0usize,
                0usize,
                0usize,
            )
        })?;
        let Some(child) = Pid::from_raw(pid as i32) else {
            // SAFETY: neither call takes a pointer.
            unsafe {
                libc::syscall(libc::SYS_prctl, libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                loop {
                    libc::syscall(libc::SYS_pause);
                }
            }
        };
        let opened = fs::write(format!("/proc/{pid}/uid_map"), uids)
            .and_then(|()| fs::write(format!("/proc/{pid}/gid_map"), gids))
            .and_then(|()| File::open(format!("/proc/{pid}/ns/user")));
        kill_process(child, Signal::KILL)?;
        let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
        rustix::io::retry_on_intr(|| waitpid(Some(child), any_kind))?;
        opened.map(Self)
    }

    /// For a mount that is still detached.
    pub fn apply(&self, mount: impl AsFd, depth: Depth) -> io::Result<()> {
        let namespace = self.0.as_raw_fd() as u64;
        mount::set_attributes(mount, [libc::MOUNT_ATTR_IDMAP, 0, 0, namespace], depth)
    }
}
