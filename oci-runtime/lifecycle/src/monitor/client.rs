//! Talks to a monitor, and through it to guest-init.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use runxc_protocol::{self as protocol, Reply, Request};

use super::{Answer, Command, LastWords, Step};
use crate::error::{Context, Error, Result, printable};
use crate::sys::caller::Caller;
use crate::sys::channel::Channel;

/// How long a monitor or a guest may take over a request, its boot included.
pub const TIME_LIMIT: Duration = Duration::from_secs(120);

/// How long a monitor gets to say why the guest's connection closed.
const LAST_WORDS_LIMIT: Duration = Duration::from_secs(5);

pub struct Client {
    caller: Caller,
    /// The thread that hears why the VM ended must note it before another finds only the end.
    turn: Mutex<()>,
    last_words: OnceLock<LastWords>,
    ended: OnceLock<Fate>,
}

/// How a VM ended.
pub enum Fate {
    /// By SIGKILL: any other end of a monitor leaves its cause.
    Killed,
    Crashed(String),
    /// The monitor outlived the guest.
    Explained(String),
    Retired,
}

impl From<&Fate> for Error {
    fn from(fate: &Fate) -> Self {
        Self::Failed(match fate {
            Fate::Killed => "the VM's monitor was killed by SIGKILL".into(),
            Fate::Crashed(cause) | Fate::Explained(cause) => cause.clone(),
            Fate::Retired => "the container has been saved or moved".into(),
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
        let channel = self.caller.channel.try_clone();
        let clone = Self::over(channel.context("cannot copy a descriptor")?);
        match self.last_words.get() {
            Some(last_words) => clone.knowing(last_words),
            None => Ok(clone),
        }
    }

    fn over(channel: Channel) -> Self {
        Self {
            caller: Caller::new(channel),
            turn: Mutex::new(()),
            last_words: OnceLock::new(),
            ended: OnceLock::new(),
        }
    }

    /// For a monitor that may crash before its first answer.
    pub(super) fn knowing(mut self, last_words: &LastWords) -> Result<Self> {
        let last_words = last_words.try_clone();
        self.last_words = last_words.context("cannot copy a descriptor")?.into();
        Ok(self)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let last_words = self.last_words.get().map(AsFd::as_fd);
        last_words.into_iter().chain([self.caller.as_fd()])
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
        if !self.has_ended() {
            let news = self.caller.next_unasked(LAST_WORDS_LIMIT);
            // What matters of it is kept.
            let _ = self.interpret(news.map(|answer| (answer, None)));
        }
        self.ended.get()
    }

    /// As far as any call has shown.
    pub fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    pub(super) fn command(
        &self,
        command: &Command,
        fd: Option<BorrowedFd>,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let (answer, mut fd) = self.interpret(self.caller.call(command, fd))?;
        if matches!(command, Command::Hold | Command::Transfer(Step::Load))
            && let Some(last_words) = fd.take().and_then(LastWords::from_monitor)
        {
            self.last_words.get_or_init(|| last_words);
        }
        Ok((answer, fd))
    }

    fn interpret(
        &self,
        received: io::Result<(Answer, Option<OwnedFd>)>,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let last_words = || self.last_words.get().and_then(LastWords::read);
        let fate = match received {
            Ok((Answer::Failed(message), _)) => return Err(Error::Failed(printable(&message))),
            Ok((Answer::Ended(message), _)) => {
                let panic = last_words().map_or(String::new(), |words| format!("\n{words}"));
                Fate::Explained(printable(&message) + &panic)
            }
            Ok((Answer::Retired, _)) => Fate::Retired,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                last_words().map_or(Fate::Killed, Fate::Crashed)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(Error::Failed("the VM's monitor does not answer".into()));
            }
            other => return other.context("cannot talk to the VM's monitor"),
        };
        Err(self.ended.get_or_init(|| fate).into())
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
        other => guest_failure(other),
    })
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

#[test]
fn the_answer_to_a_call_that_timed_out_is_not_taken_for_the_next() {
    let (ours, monitor) = Channel::pair().unwrap();
    ours.set_time_limit(Duration::from_millis(1)).unwrap();
    let client = Client::over(ours);
    let plug = || client.plug(monitor.as_fd(), [0; 6]);
    assert!(plug().unwrap_err().to_string().contains("does not answer"));
    for slot in [1, 2] {
        monitor.send(&Answer::Slot(slot)).unwrap();
    }
    assert_eq!(plug().unwrap(), 2);

    plug().unwrap_err();
    monitor.send(&Answer::Slot(3)).unwrap();
    monitor.send(&Answer::Ended("why".into())).unwrap();
    drop(monitor);
    assert!(matches!(client.fate(), Some(Fate::Explained(cause)) if cause == "why"));
}
