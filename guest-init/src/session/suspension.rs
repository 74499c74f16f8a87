//! Holds a session still while the VM is copied. In the copy the host's connections are gone, and
//! the session goes on over a new one, with no byte of output lost or repeated.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::Result;
use runxc_protocol::{Failure, Reply, send};
use rustix::event::PollFlags;

use super::errands::Errand;
use super::stream::Stream;
use super::{Duties, Session};
use crate::sys::{self, check};

const CLOSE_KEPT_FILES: &str = "/sys/module/fuse/parameters/pause_keeping";

impl Session<'_> {
    pub(super) fn run_errands(&mut self, duties: Duties) -> Result<()> {
        for errand in duties.errands.take() {
            match errand {
                Errand::Suspend { connection, freeze } => {
                    if freeze {
                        duties.cgroup.freeze(true)?;
                    }
                    // The copy would not hear of changes to them.
                    sys::set(CLOSE_KEPT_FILES, 1)?;
                    let moved = self.suspend(connection, duties)?;
                    // The copy of a paused container runs.
                    if freeze || moved {
                        duties.cgroup.freeze(false)?;
                    }
                    if moved {
                        send(&mut self.connection, &Reply::Done)?;
                    }
                }
                Errand::Attach(mut connection) => {
                    let refusal = Failure::new("the container has not been moved");
                    let _ = send(&mut connection, &Reply::Failed(refusal));
                }
            }
        }
        Ok(())
    }

    /// Returns whether this VM has turned out to be the copy.
    fn suspend(&mut self, mut request: File, duties: Duties) -> Result<bool> {
        if send(&mut request, &Reply::Done).is_ok() {
            sys::wait_for(request.as_fd(), PollFlags::IN, None)?;
        }
        // The VMM resets connections in the order of their age, so ours has gone by now.
        let at_once = Some(Duration::ZERO);
        if !sys::wait_for(self.connection.as_fd(), PollFlags::RDHUP, at_once)? {
            return Ok(false);
        }
        let successor = loop {
            if let Errand::Attach(connection) = duties.errands.wait()? {
                break connection;
            }
        };
        let (new, old) = (successor.as_raw_fd(), self.connection.as_raw_fd());
        // SAFETY: both are open, and the second stays so, for another connection.
        check(unsafe { libc::dup3(new, old, libc::O_CLOEXEC) })?;
        self.inbox.clear();
        self.streams.values_mut().for_each(Stream::renew_window);
        Ok(true)
    }
}
