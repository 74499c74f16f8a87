//! Talks to a monitor, and through it to guest-init.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use runxc_protocol::{self as protocol, Reply, Request};

use super::{Answer, Command};
use crate::error::{Context, Error, Result, printable};
use crate::sys::channel::Channel;

/// How long a monitor or a guest may take over a request, its boot included.
pub const TIME_LIMIT: Duration = Duration::from_secs(120);

/// How long a monitor gets to say why the guest's connection closed.
const LAST_WORDS_LIMIT: Duration = Duration::from_secs(5);

pub struct Client {
    channel: Channel,
    turn: Mutex<()>,
    ended: OnceLock<Fate>,
}

/// How a VM ended.
pub enum Fate {
    Killed,
    Explained(String),
}

impl From<&Fate> for Error {
    fn from(fate: &Fate) -> Self {
        Self::Failed(match fate {
            Fate::Killed => "the VM's monitor was killed".into(),
            Fate::Explained(last_words) => last_words.clone(),
        })
    }
}

impl Client {
    pub fn new(channel: Channel) -> Result<Self> {
        channel
            .set_time_limit(TIME_LIMIT)
            .context("cannot set a time limit")?;
        Ok(Self::over(channel))
    }

    pub fn connect(socket: &Path, limit: Duration) -> Result<Self> {
        match Channel::connect(socket, limit) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Err(Error::NotRunning),
            connected => connected
                .map(Self::over)
                .context("cannot reach the VM's monitor"),
        }
    }

    /// The same connection, for another process. They must not use it at the same time.
    pub fn try_clone(&self) -> Result<Self> {
        self.channel
            .try_clone()
            .map(Self::over)
            .context("cannot copy a descriptor")
    }

    fn over(channel: Channel) -> Self {
        Self {
            channel,
            turn: Mutex::new(()),
            ended: OnceLock::new(),
        }
    }

    /// Keeps the VM running while this connection is open. When it returns, the jail is closed.
    pub fn hold(&self) -> Result<()> {
        self.command(&Command::Hold, None).map(drop)
    }

    /// Says whether that was the last hold.
    pub fn release(&self) -> Result<bool> {
        Ok(matches!(
            self.command(&Command::Release, None)?.0,
            Answer::Last
        ))
    }

    /// A new connection to guest-init, with a time limit.
    pub fn guest(&self, limit: Duration) -> Result<UnixStream> {
        let (_, fd) = self.command(&Command::Connect, None)?;
        let stream = UnixStream::from(fd.ok_or_else(nonsense)?);
        let limited = stream
            .set_read_timeout(Some(limit))
            .and(stream.set_write_timeout(Some(limit)));
        limited.context("cannot set a time limit")?;
        Ok(stream)
    }

    /// A connection to a TCP port on the guest's loopback, with no time limit.
    pub fn dial(&self, port: u16) -> Result<UnixStream> {
        let mut stream = self.guest(TIME_LIMIT)?;
        call(&mut stream, &Request::Dial { port })?;
        let unlimited = stream
            .set_read_timeout(None)
            .and(stream.set_write_timeout(None));
        unlimited
            .context("cannot lift a time limit")
            .map(|()| stream)
    }

    pub fn plug(&self, tap: BorrowedFd, mac: [u8; 6]) -> Result<u8> {
        match self.command(&Command::Plug { mac }, Some(tap))? {
            (Answer::Slot(slot), _) => Ok(slot),
            _ => Err(nonsense()),
        }
    }

    pub fn unplug(&self, slot: u8) -> Result<()> {
        self.command(&Command::Unplug { slot }, None).map(drop)
    }

    /// Says why a container could not be created or taken over.
    pub fn explain(&self, error: Error) -> Error {
        match error {
            Error::NotRunning => self.fate().map_or(error, Error::from),
            other => Error::Failed(format!("unable to start container process: {other}")),
        }
    }

    /// For when a connection to the guest has closed. `None` if the VM is still there.
    pub fn fate(&self) -> Option<&Fate> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if self.ended.get().is_none() && self.channel.set_time_limit(LAST_WORDS_LIMIT).is_ok() {
            let _ = self.receive();
        }
        self.ended.get()
    }

    pub(super) fn command(
        &self,
        command: &Command,
        fd: Option<BorrowedFd>,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        // If this fails, what there is to read says why.
        let _ = self.channel.send_with(command, fd);
        self.receive()
    }

    fn receive(&self) -> Result<(Answer, Option<OwnedFd>)> {
        let mut received = self.channel.receive_with();
        // A reset is reported once, ahead of the messages that were sent before it.
        if matches!(&received, Err(error) if error.kind() == ErrorKind::ConnectionReset) {
            received = self.channel.receive_with();
        }
        let fate = match received {
            Ok((Answer::Failed(message), _)) => return Err(Error::Failed(printable(&message))),
            Ok((Answer::Ended(message), _)) => Fate::Explained(printable(&message)),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Fate::Killed,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(Error::Failed("the VM's monitor does not answer".into()));
            }
            other => return other.context("cannot talk to the VM's monitor"),
        };
        Err(self.ended.get_or_init(|| fate).into())
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

pub(super) fn nonsense() -> Error {
    Error::Failed("the VM's monitor gave an answer that does not fit".into())
}

/// Makes the request of a connection from [`Client::guest`]. Its time limit covers the whole
/// exchange, however slowly the guest lets the bytes through.
pub fn call(stream: &mut UnixStream, request: &Request) -> Result<Reply> {
    let limit = stream.read_timeout().ok().flatten().unwrap_or(TIME_LIMIT);
    let deadline = Instant::now() + limit;
    protocol::call(&mut Hurried { stream, deadline }, request).map_err(|error| match error {
        protocol::Error::Io(error) if error.kind() == ErrorKind::WouldBlock => Error::Failed(
            format!("the guest did not answer within {} s", limit.as_secs()),
        ),
        protocol::Error::Io(_) | protocol::Error::Closed => Error::NotRunning,
        other => Error::flatten(other),
    })
}

struct Hurried<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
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
