//! Requests to guest-init, each within a time limit.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use runxc_error::{Error, Result};
use runxc_protocol::{self as protocol, Reply, Request};

use super::TIME_LIMIT;

/// Makes the request of a connection from [`Client::guest`](super::Client::guest). Its time limit covers the whole
/// exchange, however slowly the guest lets the bytes through.
pub fn call(stream: &mut UnixStream, request: &Request) -> Result<Reply> {
    let limit = stream.read_timeout().ok().flatten().unwrap_or(TIME_LIMIT);
    let deadline = Instant::now() + limit;
    let answer = protocol::call(&mut Hurried { stream, deadline }, request);
    answer.map_err(|error| late_or_failed(error, limit))
}

pub(super) fn late_or_failed(error: protocol::Error, limit: Duration) -> Error {
    match error {
        protocol::Error::Io(error) if error.kind() == ErrorKind::WouldBlock => Error::Failed(
            format!("the guest did not answer within {} s", limit.as_secs()),
        ),
        other => guest_failure(other),
    }
}

pub(super) fn guest_failure(error: protocol::Error) -> Error {
    match error {
        protocol::Error::Io(_) | protocol::Error::Closed => Error::NotRunning,
        other => Error::flatten(other),
    }
}

pub(super) struct Hurried<'a> {
    pub stream: &'a UnixStream,
    pub deadline: Instant,
}

impl Hurried<'_> {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        match self.deadline.saturating_duration_since(Instant::now()) {
            Duration::ZERO => Err(ErrorKind::WouldBlock.into()),
            left => Ok(Some(left)),
        }
    }
}

impl Read for Hurried<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.time_left()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Hurried<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.time_left()?)?;
        self.stream
            .write(&bytes[..bytes.len().min(protocol::MAX_CHUNK)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
