//! The descriptors that the engine gives a process, and their counterparts in the guest.

use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use runxc_error::{Context, Error, Result};
use runxc_ipc::channel::{send_bytes, with_address};
use runxc_ipc::parcel::{fd, optional_fd};
use runxc_protocol::{Descriptor, Session, Stdio, WindowSize};
use runxc_spec::ProcessSpec;
use runxc_sys::fork;
use runxc_sys::report::{self, LogFormat, Role};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, FileType, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio;
use rustix::termios::{self, OptionalActions, Winsize};
use serde::{Deserialize, Serialize};

use super::io::{Launch, ProxyIo};
use super::sockets::Inherited;

#[derive(Serialize, Deserialize)]
pub struct Streams {
    /// By number.
    plain: Vec<Stream>,
    terminal: Option<Terminal>,
    pub(super) listeners: Vec<Inherited>,
    /// Where the proxy's own complaints go.
    #[serde(with = "fd")]
    errors: OwnedFd,
    log: Option<Log>,
}

/// With a copy of the descriptor, if it has a stream.
#[derive(Serialize, Deserialize)]
struct Stream(Descriptor, #[serde(with = "optional_fd")] Option<OwnedFd>);

#[derive(Serialize, Deserialize)]
struct Log(#[serde(with = "fd")] OwnedFd, LogFormat);

#[derive(Serialize, Deserialize)]
struct Terminal {
    #[serde(with = "fd")]
    input: OwnedFd,
    #[serde(with = "fd")]
    output: OwnedFd,
}

impl Streams {
    /// Takes the caller's descriptors, or sends the engine a new terminal. A process that
    /// has run before keeps the streams that it had `earlier`.
    pub fn open(
        process: &ProcessSpec,
        launch: &Launch,
        io: ProxyIo,
        earlier: Option<&Stdio>,
    ) -> Result<Self> {
        if earlier.is_some_and(|stdio| stdio.terminal.is_some() != process.terminal) {
            let problem = "it must be as it was when the container started";
            return Err(Error::invalid("process.terminal", problem));
        }
        let copy = |fd: BorrowedFd| fd.try_clone_to_owned().context("cannot copy a descriptor");
        let given = io
            .stdio
            .as_ref()
            .map(|given| given.each_ref().map(AsFd::as_fd));
        let stdio = given.unwrap_or([stdio::stdin(), stdio::stdout(), stdio::stderr()]);
        let mut errors = copy(stdio[2])?;
        let terminal = match (process.terminal, &launch.console_socket) {
            (false, None) => None,
            (false, Some(_)) => {
                return Err(Error::invalid(
                    "--console-socket",
                    "the process has no terminal",
                ));
            }
            (true, None) if launch.detached => {
                let problem = "a detached process with a terminal needs --console-socket";
                return Err(Error::invalid("process.terminal", problem));
            }
            (true, None) => Some(Terminal {
                input: copy(stdio[0])?,
                output: copy(stdio[1])?,
            }),
            (true, Some(socket)) => {
                let what = format!("cannot send a terminal to {}", socket.display());
                errors = new_terminal(socket, process.console_size()).context(what)?;
                Some(Terminal {
                    input: copy(errors.as_fd())?,
                    output: copy(errors.as_fd())?,
                })
            }
        };
        let (mut plain, mut listeners) = (Vec::new(), Vec::new());
        let count = earlier.map(|stdio| stdio.descriptors.len() as u32);
        for number in 0..count.unwrap_or(launch.preserve_fds.saturating_add(3)) {
            if terminal.is_some() && number < 3 {
                plain.push(Stream(Descriptor::Null, None));
                continue;
            }
            let fd = stdio
                .get(number as usize)
                .map_or_else(|| inherited(number), |&fd| Ok(fd))?;
            if number > 2
                && let Some(listener) = Inherited::of(number, fd)?
            {
                listeners.push(listener);
                plain.push(Stream(Descriptor::Null, None));
                continue;
            }
            let mut kind = classify(number, fd)?;
            if let (2, Descriptor::Output, Some(Stream(_, Some(stdout)))) =
                (number, kind, plain.get(1))
                && identity(stdout) == identity(fd)
            {
                kind = Descriptor::SameAs(1);
            }
            let kind = earlier.map_or(kind, |stdio| stdio.descriptors[number as usize]);
            let has_stream = !matches!(kind, Descriptor::Null | Descriptor::SameAs(_));
            plain.push(Stream(kind, has_stream.then(|| copy(fd)).transpose()?));
        }
        Ok(Self {
            plain,
            terminal,
            listeners,
            errors,
            log: io.log.map(|(log, format)| Log(log, format)),
        })
    }

    /// For `exec`, whose proxy has no way to pass clients on.
    pub fn refuse_listeners(&self) -> Result<()> {
        match self.listeners.is_empty() {
            true => Ok(()),
            false => Err(Error::refused(
                "a listening socket",
                "only the container's command can inherit one",
            )),
        }
    }

    pub fn for_guest(&self) -> Stdio {
        Stdio {
            terminal: self
                .terminal
                .as_ref()
                .map(|terminal| window_size(terminal.sized())),
            descriptors: self.plain.iter().map(|stream| stream.0).collect(),
        }
    }

    /// Makes the calling process a proxy, which `subject` names in messages and `name` in `ps`. It
    /// leaves its caller's session, and closes all descriptors but its streams and `others`.
    ///
    /// # Safety
    ///
    /// As for [`fork::keep_only`].
    pub(super) unsafe fn adopt(
        &mut self,
        subject: &'static str,
        name: &CStr,
        others: &[BorrowedFd],
    ) -> Result<()> {
        report::crashes_of(subject, Role::Proxy);
        let terminal = self
            .terminal
            .iter()
            .flat_map(|terminal| [&terminal.input, &terminal.output]);
        let own = self
            .plain
            .iter()
            .flat_map(|stream| &stream.1)
            .chain(terminal);
        let own = own
            .chain(self.log.iter().map(|log| &log.0))
            .chain([&self.errors]);
        let own = own
            .map(AsFd::as_fd)
            .chain(self.listeners.iter().map(AsFd::as_fd));
        let keep: Vec<_> = own.chain(others.iter().copied()).collect();
        // SAFETY: the caller has given the rest up.
        unsafe { fork::keep_only(&keep, Some(self.errors.as_fd())) }
            .context("cannot close inherited descriptors")?;
        if let Some(Log(log, format)) = self.log.take() {
            report::log_to(log, format);
        }
        fork::detach_as(name);
        if let Some(terminal) = &self.terminal {
            // So that a resize raises SIGWINCH. It fails, as it should, for the caller's own terminal.
            let _ = rustix::process::ioctl_tiocsctty(&terminal.input);
        }
        Ok(())
    }

    /// Starts copying. Returns the terminal whose size the guest's should follow.
    pub(super) fn attach(self, session: &mut Session) -> io::Result<Option<OwnedFd>> {
        for (number, Stream(kind, fd)) in (0..).zip(self.plain) {
            let Some(fd) = fd else { continue };
            match kind {
                Descriptor::Input => session.input(number, Blocking::new(fd))?,
                Descriptor::Duplex => {
                    session.input(number, Blocking::new(fd.try_clone()?))?;
                    session.output(
                        number,
                        Blocking {
                            fd,
                            half_close: true,
                        },
                    )?;
                }
                _ => session.output(number, Blocking::new(fd))?,
            }
        }
        let Some(terminal) = self.terminal else {
            return Ok(None);
        };
        let sized = terminal.sized().try_clone()?;
        // The engine may have sized it since the process was described.
        let _ = session.remote().resize(window_size(&sized));
        session.input(0, Blocking::new(terminal.input))?;
        session.output(0, Blocking::new(terminal.output))?;
        Ok(Some(sized))
    }
}

impl Terminal {
    fn sized(&self) -> &OwnedFd {
        if termios::isatty(&self.input) {
            &self.input
        } else {
            &self.output
        }
    }
}

pub fn window_size(terminal: impl AsFd) -> WindowSize {
    let size = termios::tcgetwinsize(terminal);
    size.map_or(WindowSize::default(), |size| WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Sends the engine the master of a raw terminal, and returns the other end.
fn new_terminal(socket: &Path, size: Option<WindowSize>) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let peer = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut settings = termios::tcgetattr(&peer)?;
    settings.make_raw();
    termios::tcsetattr(&peer, OptionalActions::Now, &settings)?;
    if let Some(WindowSize {
        rows: ws_row,
        columns: ws_col,
    }) = size
    {
        termios::tcsetwinsize(
            &peer,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )?;
    }
    let engine = net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    with_address(socket, |address| net::connect(&engine, address))?;
    let name = pty::ptsname(&master, Vec::new())?;
    send_bytes(engine.as_fd(), name.as_bytes(), &[master.as_fd()])?;
    Ok(peer)
}

/// A descriptor that this process was started with. Those that it opened itself close on exec.
fn inherited(number: u32) -> Result<BorrowedFd<'static>> {
    // SAFETY: F_GETFD only reads the flags of a descriptor, if it is open.
    if unsafe { libc::fcntl(number as i32, libc::F_GETFD) } != 0 {
        return Err(Error::invalid(
            "--preserve-fds",
            format!("descriptor {number} is not open"),
        ));
    }
    // SAFETY: it is open, and nothing in this process owns it, so nothing closes it.
    Ok(unsafe { BorrowedFd::borrow_raw(number as i32) })
}

fn classify(number: u32, fd: BorrowedFd) -> Result<Descriptor> {
    let what = format!("descriptor {number}");
    let (stat, flags) = (
        fs::fstat(fd).context(&what)?,
        fs::fcntl_getfl(fd).context(&what)?,
    );
    let kind = FileType::from_raw_mode(stat.st_mode);
    let is_stream = || {
        sockopt::socket_type(fd) == Ok(SocketType::STREAM)
            && sockopt::socket_acceptconn(fd) == Ok(false)
    };
    let refused = || {
        Error::refused(
            &what,
            "only a stream of bytes, or a socket that listens for streams, can be carried into a VM",
        )
    };
    Ok(match (number, kind, flags & OFlags::ACCMODE) {
        (_, FileType::CharacterDevice, _) if stat.st_rdev == fs::makedev(1, 3) => Descriptor::Null,
        (0, ..) => Descriptor::Input,
        (1 | 2, ..) => Descriptor::Output,
        _ if kind == FileType::Directory || flags.contains(OFlags::PATH) => return Err(refused()),
        (_, FileType::Socket, _) if is_stream() => Descriptor::Duplex,
        (_, FileType::CharacterDevice, OFlags::RDWR) => Descriptor::Duplex,
        (_, _, OFlags::RDONLY) => Descriptor::Input,
        (_, _, OFlags::WRONLY) => Descriptor::Output,
        _ => return Err(refused()),
    })
}

fn identity(fd: impl AsFd) -> Option<(u64, u64)> {
    fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino))
}

/// Blocks even if another process that shares the descriptor has made it non-blocking.
struct Blocking {
    fd: OwnedFd,
    /// For a socket whose other direction another thread has open.
    half_close: bool,
}

impl Blocking {
    fn new(fd: OwnedFd) -> Self {
        Self {
            fd,
            half_close: false,
        }
    }

    fn retry(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call() {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&self.fd, ready)], None)?,
                result => return Ok(result?),
            };
        }
    }
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, || rustix::io::read(&self.fd, &mut *buffer))
    }
}

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, || rustix::io::write(&self.fd, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        if self.half_close {
            // It fails if the peer has gone.
            let _ = net::shutdown(&self.fd, net::Shutdown::Write);
        }
    }
}
