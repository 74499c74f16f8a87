//! The ways from a sender to a receiver. None is open to strangers.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;

use super::tls;

/// For a receiver that was started at the same moment.
const START_GRACE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Options {
    /// Give up when the other end has been silent for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    tls: tls::Files,
}

#[derive(Clone)]
pub enum Endpoint {
    Unix(PathBuf),
    Tls(String),
    Exec(String),
    Stdio,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':') {
            None if text == "stdio" || text == "-" => Ok(Self::Stdio),
            Some(("unix", path)) if !path.is_empty() => Ok(Self::Unix(path.into())),
            Some(("tls", address)) if address.contains(':') => Ok(Self::Tls(address.into())),
            Some(("exec", command)) => Ok(Self::Exec(command.into())),
            Some(("tcp", _)) => Err("plain TCP would show anyone the container's memory; use tls:"),
            _ => Err("it is none of unix:PATH, tls:HOST:PORT, exec:COMMAND and stdio"),
        }
    }
}

pub trait Link: Read + Write {}

impl<T: Read + Write> Link for T {}

impl Endpoint {
    pub fn connect(&self, options: &Options) -> Result<Box<dyn Link>> {
        let limit = options.timeout;
        Ok(match self {
            Self::Unix(path) => {
                let stream = patiently(|| UnixStream::connect(path));
                let stream =
                    stream.with_context(|| format!("no receiver is at {}", path.display()))?;
                Box::new(Timed::over(stream, limit)?)
            }
            Self::Tls(address) => Box::new(tls::connect(address, &options.tls, limit)?),
            Self::Exec(command) => {
                let (ours, theirs) = UnixStream::pair()?;
                let theirs = OwnedFd::from(theirs);
                let mut shell = Command::new("sh");
                shell
                    .args(["-c", command])
                    .stdin(Stdio::from(theirs.try_clone()?));
                // It ends when the link does, and need not be waited for.
                shell.stdout(theirs).spawn().context("cannot run sh")?;
                Box::new(Timed::over(ours, limit)?)
            }
            Self::Stdio => {
                let (input, output) = (io::stdin(), io::stdout());
                Box::new(Timed::new(input.as_fd(), output.as_fd(), limit)?)
            }
        })
    }

    /// Waits for a sender, however long that takes.
    pub fn accept(&self, options: &Options) -> Result<Box<dyn Link>> {
        match self {
            Self::Unix(path) => {
                let stream = accept_one(path);
                let stream =
                    stream.with_context(|| format!("cannot listen at {}", path.display()))?;
                Ok(Box::new(Timed::over(stream, options.timeout)?))
            }
            Self::Tls(address) => Ok(Box::new(tls::accept(
                address,
                &options.tls,
                options.timeout,
            )?)),
            Self::Exec(_) => bail!("only a sender can run a command; receive from stdio"),
            Self::Stdio => self.connect(options),
        }
    }
}

pub fn patiently<T>(mut connect: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match connect().map_err(|error| (error.kind(), error)) {
            Err((ErrorKind::NotFound | ErrorKind::ConnectionRefused, _))
                if start.elapsed() < START_GRACE =>
            {
                std::thread::sleep(START_GRACE / 40);
            }
            result => return result.map_err(|(_, error)| error),
        }
    }
}

/// Only the socket's owner can connect. One that a killed receiver left is replaced.
fn accept_one(path: &Path) -> io::Result<UnixStream> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    if is_socket && is_abandoned(path) {
        fs::remove_file(path)?;
    }
    let umask = rustix::process::umask(Mode::from(0o177));
    let listener = UnixListener::bind(path);
    rustix::process::umask(umask);
    let accepted = listener?.accept();
    fs::remove_file(path)?;
    Ok(accepted?.0)
}

/// A probe of the wrong type is told so by a live socket, which never sees it.
fn is_abandoned(socket: &Path) -> bool {
    let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Two descriptors, on which no call waits for longer than the limit.
pub struct Timed {
    input: File,
    output: File,
    limit: Duration,
    /// For all calls together.
    pub deadline: Option<Instant>,
}

impl Timed {
    pub fn over(socket: impl AsFd, limit: Duration) -> io::Result<Self> {
        Self::new(&socket, &socket, limit)
    }

    fn new(input: impl AsFd, output: impl AsFd, limit: Duration) -> io::Result<Self> {
        let own = |fd: &dyn AsFd| {
            rustix::io::ioctl_fionbio(fd, true)?;
            fd.as_fd().try_clone_to_owned().map(File::from)
        };
        Ok(Self {
            input: own(&input)?,
            output: own(&output)?,
            limit,
            deadline: None,
        })
    }

    fn retry(
        &self,
        file: &File,
        ready: PollFlags,
        mut call: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let left = self
                .deadline
                .map(|end| end.checked_duration_since(Instant::now()));
            let limit = left
                .unwrap_or(Some(self.limit))
                .ok_or(ErrorKind::TimedOut)?;
            match call(file) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            let wait = Timespec::try_from(limit).ok();
            if poll(&mut [PollFd::new(file, ready)], wait.as_ref())? == 0 {
                let silence = format!("the other end was silent for {limit:?}");
                return Err(io::Error::new(ErrorKind::TimedOut, silence));
            }
        }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(&self.input, PollFlags::IN, |mut file| file.read(buffer))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(&self.output, PollFlags::OUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
