//! The asking end of a channel on which each request gets one answer.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::{self, Channel};

pub trait Answer: DeserializeOwned {
    /// Whether it was sent unasked, and no other follows.
    fn is_final(&self) -> bool {
        false
    }
}

/// Any thread may use it. The answer to a call that has timed out is not taken for a later one's.
pub struct Caller {
    pub channel: Channel,
    answers_due: Mutex<usize>,
}

impl Caller {
    pub fn new(channel: Channel) -> Self {
        Self {
            channel,
            answers_due: Mutex::new(0),
        }
    }

    pub fn call<A: Answer>(
        &self,
        request: &impl Serialize,
        fd: Option<BorrowedFd>,
    ) -> io::Result<(A, Option<OwnedFd>)> {
        let mut due = (self.answers_due.lock()).unwrap_or_else(PoisonError::into_inner);
        match self.channel.send_with(request, fd) {
            // If the peer has gone, what there is to read says why.
            Err(error) if !channel::is_closed(&error) => return Err(error),
            _ => *due += 1,
        }
        loop {
            let received = self.receive::<A>(&mut due)?;
            if *due == 0 || received.0.is_final() {
                return Ok(received);
            }
        }
    }

    /// Skips late answers. `WouldBlock` if nothing comes within `limit`.
    pub fn next_unasked<A: Answer>(&self, limit: Duration) -> io::Result<A> {
        let mut due = (self.answers_due.lock()).unwrap_or_else(PoisonError::into_inner);
        let limit = Timespec::try_from(limit).ok();
        loop {
            if retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], limit.as_ref()))? == 0
            {
                return Err(ErrorKind::WouldBlock.into());
            }
            let is_unasked = *due == 0;
            let (answer, _) = self.receive::<A>(&mut due)?;
            if is_unasked || answer.is_final() {
                return Ok(answer);
            }
        }
    }

    fn receive<A: Answer>(&self, due: &mut usize) -> io::Result<(A, Option<OwnedFd>)> {
        let mut received = self.channel.receive_with();
        // A reset is reported once, ahead of the messages that were sent before it.
        if matches!(&received, Err(error) if error.kind() == ErrorKind::ConnectionReset) {
            received = self.channel.receive_with();
        }
        // One that cannot be parsed has come all the same.
        if !matches!(&received, Err(error) if error.kind() != ErrorKind::InvalidData) {
            *due = due.saturating_sub(1);
        }
        received
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
