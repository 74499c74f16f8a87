//! Holds a session still while the VM is copied. In the copy the host's connections are gone, and
//! the session goes on over a new one, with no byte of output lost or repeated.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use runxc_protocol::{Failure, Reply, send};
use rustix::event::PollFlags;
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::requests::SessionRequest;
use super::stream::Stream;
use super::{Duties, Session};
use crate::sys::{self, check};
use crate::{files, identity};

/// How long the system calls that are under way may take.
const FREEZE_LIMIT: Duration = Duration::from_secs(20);
/// How long to wait for memory after running out.
const BACK_OFF: Duration = Duration::from_millis(100);

impl Session<'_> {
    /// Whatever goes wrong with a request, the container goes on. An error is that of its own
    /// connection.
    pub(super) fn run_errands(&mut self, duties: Duties) -> Result<()> {
        for request in duties.requests.take() {
            match request {
                SessionRequest::Suspend { connection, freeze } => {
                    self.freezer = duties.cgroup.freezer().ok();
                    let moved = self.suspend(connection, freeze, duties)?;
                    // The copy of a paused container runs.
                    if freeze || moved {
                        let thawed = match &self.freezer {
                            Some(freezer) => freezer.thaw().map_err(Into::into),
                            None => duties.cgroup.thaw(),
                        };
                        sys::log_failure("thaw a container", thawed);
                    }
                    if moved {
                        send(&mut self.connection, &Reply::Done)?;
                    }
                }
                SessionRequest::Attach(connection, _) => refuse(connection, "has not been moved"),
            }
        }
        Ok(())
    }

    /// Returns whether this VM has turned out to be the copy.
    fn suspend(&mut self, mut request: File, freeze: bool, duties: Duties) -> Result<bool> {
        // For a copy's hostname. Entering it there would write to the page of every namespace.
        let uts = ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME;
        let is_in_uts = move_into_thread_name_spaces(self.child.as_fd(), uts).is_ok();
        let prepare = || {
            ensure!(
                !freeze || duties.cgroup.freeze(FREEZE_LIMIT)?,
                "a process of the container does not stop; it may be waiting for a volume"
            );
            files::close_kept()
        };
        if let Err(error) = prepare() {
            sys::reply(&mut request, &Reply::Failed(sys::failure(&error)));
            return Ok(false);
        }
        if send(&mut request, &Reply::Done).is_ok() {
            is_ready(&request, PollFlags::IN, None);
        }
        // The VMM resets connections in the order of their age, so ours has gone by now.
        if !is_ready(self.connection, PollFlags::RDHUP, Some(Duration::ZERO)) {
            return Ok(false);
        }
        let successor = loop {
            match duties.requests.wait()? {
                SessionRequest::Attach(mut connection, arrival) => {
                    match identity::assume(&arrival, is_in_uts) {
                        Ok(()) => break connection,
                        Err(error) => {
                            sys::reply(&mut connection, &Reply::Failed(sys::failure(&error)))
                        }
                    }
                }
                SessionRequest::Suspend { connection, .. } => {
                    refuse(connection, "is still arriving")
                }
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

/// poll(2) fails only for lack of memory, and neither answer would be safe to guess.
fn is_ready(connection: &File, events: PollFlags, limit: Option<Duration>) -> bool {
    loop {
        match sys::wait_for(connection.as_fd(), events, limit) {
            Ok(is_ready) => return is_ready,
            Err(_) => std::thread::sleep(BACK_OFF),
        }
    }
}

fn refuse(mut connection: File, why: &str) {
    let refusal = Failure::new(format!("the container {why}"));
    sys::reply(&mut connection, &Reply::Failed(refusal));
}
