//! The descriptors of a process, and guest-init's ends of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use runxc_protocol::{Descriptor, Process, WindowSize};
use rustix::fs::{Uid, fchown};
use rustix::io::{fcntl_dupfd_cloexec, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use super::control::Control;
use crate::sys::check;

const STANDARD: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The process reads.
    Input,
    /// The process writes.
    Output,
    Socket,
    Terminal,
}

/// guest-init's end of a stream. It does not block.
pub struct Endpoint {
    pub fd: OwnedFd,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Streams {
    pub endpoints: BTreeMap<u32, Endpoint>,
    /// Keeps the master readable while the process has the terminal closed.
    pub terminal_slave: Option<OwnedFd>,
}

impl Streams {
    fn add(&mut self, number: usize, fd: OwnedFd, kind: Kind) -> io::Result<()> {
        ioctl_fionbio(&fd, true)?;
        self.endpoints.insert(number as u32, Endpoint { fd, kind });
        Ok(())
    }

    pub(super) fn add_terminal(&mut self, master: OwnedFd, slave: OwnedFd) -> io::Result<()> {
        self.terminal_slave = Some(slave);
        self.add(0, master, Kind::Terminal)
    }
}

enum Source {
    Own(OwnedFd),
    Null,
    SameAs(usize),
}

/// What each descriptor of the child is to be, by number.
pub struct ChildEnds(Vec<Source>);

pub fn prepare(process: &Process, listeners: &[(u32, OwnedFd)]) -> Result<(Streams, ChildEnds)> {
    let wanted = &process.stdio.descriptors;
    let mut streams = Streams::default();
    let mut sources = Vec::new();
    for number in 0..wanted.len().max(STANDARD) {
        let on_terminal = number < STANDARD && process.stdio.terminal.is_some();
        let (ours, theirs, kind) = match wanted.get(number).filter(|_| !on_terminal) {
            None | Some(Descriptor::Null) => {
                sources.push(Source::Null);
                continue;
            }
            Some(&Descriptor::SameAs(lower)) => {
                let lower = Some(lower as usize).filter(|lower| *lower < number);
                sources.push(Source::SameAs(lower.context("a copy of no descriptor")?));
                continue;
            }
            Some(Descriptor::Input) => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                (writer, reader, Kind::Input)
            }
            Some(Descriptor::Output) => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                (reader, writer, Kind::Output)
            }
            Some(Descriptor::Duplex) => {
                let (ours, theirs) = UnixStream::pair()?;
                (ours.into(), theirs.into(), Kind::Socket)
            }
        };
        // Opening /dev/stdout checks the pipe's owner.
        fchown(&theirs, Some(Uid::from_raw(process.uid)), None)?;
        streams.add(number, ours, kind)?;
        sources.push(Source::Own(theirs));
    }
    for (number, listener) in listeners {
        let source = sources.get_mut(*number as usize);
        *source.context("a listener has no descriptor")? = Source::Own(listener.try_clone()?);
    }
    Ok((streams, ChildEnds(sources)))
}

pub fn resize(master: impl AsFd, size: WindowSize) -> rustix::io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(master, size)
}

impl ChildEnds {
    /// The terminal comes from the container's own devpts, so that it has a name there.
    pub fn open_terminal(
        &mut self,
        process: &Process,
        parent: &Control,
    ) -> Result<Option<PathBuf>> {
        let Some(size) = process.stdio.terminal else {
            return Ok(None);
        };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).context("open /dev/ptmx")?;
        pty::unlockpt(&master)?;
        resize(&master, size)?;
        let path = PathBuf::from(pty::ptsname(&master, Vec::new())?.into_string()?);
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        fchown(&slave, Some(Uid::from_raw(process.uid)), None)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        parent.send_terminal(master.as_fd(), slave.as_fd())?;
        self.0[0] = Source::Own(slave);
        self.0[1..STANDARD].fill_with(|| Source::SameAs(0));
        Ok(Some(path))
    }

    /// Puts the descriptors at their numbers and closes all others but `control`, so the caller
    /// must not use or drop any other that it holds.
    pub fn install(self, control: &mut Control) -> Result<()> {
        let count = self.0.len() as RawFd;
        let kept = control.renumber(count)?;
        // Every source moves out of the way first, since it may sit on another's number.
        let mut parked: Vec<RawFd> = Vec::new();
        for source in self.0 {
            let park = |fd| fcntl_dupfd_cloexec(fd, count).map(IntoRawFd::into_raw_fd);
            parked.push(match source {
                Source::Own(fd) => park(fd)?,
                Source::Null => park(open_null()?)?,
                Source::SameAs(lower) => parked[lower],
            });
        }
        // SAFETY: this is a forked child with one thread, which uses none of the descriptors that
        // are replaced or closed here again, and leaves by execve or _exit without dropping them.
        unsafe {
            for (number, fd) in (0..).zip(parked) {
                check(libc::dup2(fd, number))?;
            }
            for (first, last) in [(count, kept - 1), (kept + 1, RawFd::MAX)] {
                if first <= last {
                    check(libc::syscall(libc::SYS_close_range, first, last, 0))?;
                }
            }
        }
        Ok(())
    }
}

fn open_null() -> Result<OwnedFd> {
    let null = File::options().read(true).write(true).open("/dev/null");
    Ok(null.context("open /dev/null")?.into())
}
