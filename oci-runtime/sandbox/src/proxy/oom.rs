//! Tells the engine of an OOM kill in the guest. Engines never ask the runtime about one: they
//! watch the host's cgroup, or look for a file.

use std::os::fd::OwnedFd;

use runxc_monitor::Client;
use runxc_spec::State;
use runxc_sys::mount::{self, Depth};
use runxc_sys::report::complain;
use rustix::fs::{FileType, Mode, mknodat};
use rustix::io::Errno;

use super::KILLED;

pub struct Reporter {
    /// Podman 4 looks for a file called `oom` there.
    bundle: Option<OwnedFd>,
    /// memory.max of the container's cgroup on the host.
    pub limit_file: Option<OwnedFd>,
    seen: bool,
}

impl Reporter {
    pub fn new(state: &State) -> Self {
        let manager = state.annotations.get("io.container.manager");
        let podman = manager.filter(|name| *name == "libpod");
        Self {
            bundle: podman.and_then(|_| mount::clone(&state.bundle, Depth::Recursive).ok()),
            limit_file: None,
            seen: false,
        }
    }

    pub fn note(&mut self) {
        self.seen = true;
        let mark = |bundle| mknodat(bundle, "oom", FileType::RegularFile, Mode::from(0o644), 0);
        match self.bundle.take().map(mark) {
            // The second is from an earlier run of the same container.
            None | Some(Ok(()) | Err(Errno::EXIST)) => {}
            Some(Err(error)) => {
                complain(format_args!("cannot tell podman of an OOM kill: {error}"))
            }
        }
    }

    /// If the OOM killer ended the container, has the host's end this process in the same way.
    /// That takes the whole cgroup, so it is done only when no other container needs the monitor.
    pub fn before_exit(self, status: u8, monitor: &Client) {
        if let Some(limit) = self.limit_file.filter(|_| self.seen && status == KILLED)
            && monitor.release().is_ok_and(|last| last)
            && let Err(error) = rustix::io::write(limit, b"0")
        {
            complain(format_args!(
                "cannot tell the engine of an OOM kill: {error}"
            ));
        }
    }
}
