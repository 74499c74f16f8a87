//! Talks to a monitor, and through it to guest-init.

mod files;
mod guest;
mod network;
mod renew;
mod transfer;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use runxc_error::{Context, Error, Result, printable};
use runxc_ipc::caller::Caller;
use runxc_ipc::channel::Channel;
use runxc_ipc::messages::monitor::{Answer, Command, Features};
use runxc_ipc::parcel::{fd, optional_fd};
use runxc_protocol::{self as protocol, Request};
use runxc_sys::lock;
use serde::{Deserialize, Serialize};

pub use self::files::{Patience, loss_warning};
pub use self::guest::call;
use crate::LastWords;

/// How long a monitor or a guest may take over a request, its boot included.
pub const TIME_LIMIT: Duration = Duration::from_secs(120);

/// How long a monitor gets to say why the guest's connection closed.
const LAST_WORDS_LIMIT: Duration = Duration::from_secs(5);

pub struct Client {
    caller: Caller,
    /// The thread that hears why the VM ended must note it before another finds only the end.
    turn: Mutex<()>,
    last_words: OnceLock<LastWords>,
    ended: OnceLock<VmExit>,
    /// Where the monitor listens, and the time limit. Without it, the features came with a hold.
    socket: Option<(PathBuf, Duration)>,
    features: Features,
    guest_features: OnceLock<protocol::Features>,
}

/// A copy of a client's connection, for a proxy. The two must not use it at the same time.
#[derive(Serialize, Deserialize)]
pub struct Hold {
    #[serde(with = "fd")]
    channel: Channel,
    #[serde(with = "optional_fd")]
    last_words: Option<OwnedFd>,
    features: u64,
}

impl From<Hold> for Client {
    fn from(hold: Hold) -> Self {
        let client = Self {
            features: Features::from_bits_truncate(hold.features),
            ..Self::over(hold.channel)
        };
        client.note_last_words(hold.last_words);
        client
    }
}

/// How a VM ended.
pub enum VmExit {
    /// By SIGKILL: any other end of a monitor leaves its cause.
    Killed,
    Crashed(String),
    /// The monitor outlived the guest.
    Explained(String),
    Retired,
}

impl From<&VmExit> for Error {
    fn from(exit: &VmExit) -> Self {
        Self::Failed(match exit {
            VmExit::Killed => "the VM's monitor was killed by SIGKILL".into(),
            VmExit::Crashed(cause) | VmExit::Explained(cause) => cause.clone(),
            VmExit::Retired => "the container has been saved or moved".into(),
        })
    }
}

impl Client {
    /// For the first holder of a monitor, which may crash before its first answer.
    pub fn new(channel: Channel, last_words: Option<OwnedFd>) -> Result<Self> {
        channel
            .set_time_limit(TIME_LIMIT)
            .context("cannot set a time limit")?;
        Ok(Hold {
            channel,
            last_words,
            features: Features::all().bits(),
        }
        .into())
    }

    pub fn connect(socket: &Path, limit: Duration) -> Result<Self> {
        match Channel::connect(socket, limit) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Err(Error::NotRunning),
            connected => Ok(Self {
                socket: Some((socket.into(), limit)),
                ..Self::over(connected.context("cannot reach the VM's monitor")?)
            }),
        }
    }

    pub fn share_hold(&self) -> Result<Hold> {
        let last_words = self
            .last_words
            .get()
            .map(|words| words.as_fd().try_clone_to_owned());
        Ok(Hold {
            channel: self
                .caller
                .channel
                .try_clone()
                .context("cannot copy a descriptor")?,
            last_words: last_words.transpose().context("cannot copy a descriptor")?,
            features: self.features()?.bits(),
        })
    }

    fn over(channel: Channel) -> Self {
        Self {
            caller: Caller::new(channel),
            turn: Mutex::new(()),
            last_words: OnceLock::new(),
            ended: OnceLock::new(),
            socket: None,
            features: Features::empty(),
            guest_features: OnceLock::new(),
        }
    }

    fn note_last_words(&self, stderr: Option<OwnedFd>) {
        if let Some(last_words) = stderr.and_then(LastWords::from_monitor) {
            self.last_words.get_or_init(|| last_words);
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let last_words = self.last_words.get().map(AsFd::as_fd);
        last_words.into_iter().chain([self.caller.as_fd()])
    }

    /// Exchanges a `Hello` with the monitor.
    fn features(&self) -> Result<Features> {
        let Some((socket, limit)) = &self.socket else {
            return Ok(self.features);
        };
        let (other, features) = (Self::connect(socket, *limit)?, Features::all().bits());
        match other.command(&Command::Hello { features }, None) {
            Ok((Answer::Hello { features }, _)) => Ok(Features::from_bits_truncate(features)),
            Ok(_) => Err(nonsense()),
            // It is the first release's. If it has died, the next command finds that out.
            Err(_) if other.has_ended() => Ok(Features::empty()),
            Err(error) => Err(error),
        }
    }

    /// Keeps the VM running while this connection is open. When it returns, the jail is closed.
    pub fn hold(&self) -> Result<()> {
        self.note_last_words(self.command(&Command::Hold, None)?.1);
        Ok(())
    }

    /// Says whether that was the last hold.
    pub fn release(&self) -> Result<bool> {
        Ok(matches!(
            self.command(&Command::Release, None)?.0,
            Answer::Last
        ))
    }

    /// The queued changes to files that the host has refused, and that nobody has asked for yet.
    pub fn lost_changes(&self) -> Result<Vec<String>> {
        if !self.features()?.contains(Features::LOST_CHANGES) {
            return Ok(Vec::new());
        }
        match self.command(&Command::LostChanges, None)?.0 {
            Answer::Messages(all) => Ok(all.iter().map(|message| printable(message)).collect()),
            _ => Err(nonsense()),
        }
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

    /// Returns its slot. The VM has it until this connection, and each copy of it, has closed.
    pub fn plug_disk(&self, disk: &runxc_vmm::Disk) -> Result<u8> {
        let command = Command::PlugDisk {
            size: disk.size,
            block_size: disk.block_size,
            is_read_only: disk.is_read_only,
        };
        if !self.features()?.contains(Features::DISKS) {
            return Err(too_old("monitor", &Features::DISKS));
        }
        match self.command(&command, Some(disk.file.as_fd()))? {
            (Answer::Slot(slot), _) => Ok(slot),
            _ => Err(nonsense()),
        }
    }

    /// Says why a container could not be created or taken over.
    pub fn explain(&self, error: Error) -> Error {
        match error {
            Error::NotRunning => self.exit().map_or(error, Error::from),
            other => Error::Failed(format!("unable to start container process: {other}")),
        }
    }

    /// For when a connection to the guest has closed. `None` if the VM is still there.
    pub fn exit(&self) -> Option<&VmExit> {
        let _turn = lock(&self.turn);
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

    fn command(
        &self,
        command: &Command,
        fd: Option<BorrowedFd>,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let _turn = lock(&self.turn);
        match self.interpret(self.caller.call(command, fd))? {
            (Answer::Unsupported, _) => Err(too_old("monitor", command)),
            answered => Ok(answered),
        }
    }

    fn interpret(
        &self,
        received: io::Result<(Answer, Option<OwnedFd>)>,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let last_words = || self.last_words.get().and_then(LastWords::read);
        let exit = match received {
            Ok((Answer::Failed(message), _)) => return Err(Error::Failed(printable(&message))),
            Ok((Answer::Ended(message), _)) => {
                let panic = last_words().map_or(String::new(), |words| format!("\n{words}"));
                VmExit::Explained(printable(&message) + &panic)
            }
            Ok((Answer::Retired, _)) => VmExit::Retired,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                last_words().map_or(VmExit::Killed, VmExit::Crashed)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(Error::Failed("the VM's monitor does not answer".into()));
            }
            other => return other.context("cannot talk to the VM's monitor"),
        };
        Err(self.ended.get_or_init(|| exit).into())
    }
}

fn too_old(peer: &str, request: &impl std::fmt::Debug) -> Error {
    Error::Failed(format!(
        "this container's {peer} is from an older runxc: restart the container to use {request:?}"
    ))
}

fn nonsense() -> Error {
    Error::Failed("the VM's monitor gave an answer that does not fit".into())
}

#[test]
fn a_command_that_the_monitor_lacks_asks_for_a_restart() {
    let (ours, monitor) = Channel::pair().unwrap();
    monitor.send(&Answer::Unsupported).unwrap();
    let client = Client::new(ours, None).unwrap();
    let refusal = client.retire().unwrap_err().to_string();
    assert!(
        refusal.ends_with("restart the container to use Retire"),
        "{refusal}"
    );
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
    assert!(matches!(client.exit(), Some(VmExit::Explained(cause)) if cause == "why"));
}
