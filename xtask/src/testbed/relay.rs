//! The outer end of the agent's port: passes xtask's own stdio through.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write, stderr, stdin, stdout};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::getpgrp;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};

use super::wire::{self, Kind};

pub const BOOT_LIMIT: Duration = Duration::from_secs(600);
const RESIZE_INTERVAL: Duration = Duration::from_millis(250);
const KILLED_BY_SIGPIPE: u8 = 141;

/// Has the agent run `argv`, and returns the exit status.
pub fn run(port: UnixStream, argv: &[OsString]) -> Result<u8> {
    port.set_read_timeout(Some(BOOT_LIMIT))?;
    wire::receive(&port).context("it did not boot")?;
    port.set_read_timeout(None)?;

    for word in argv {
        wire::send(&port, Kind::Argument, word.as_bytes())?;
    }
    // Touching the terminal from the background would stop xtask.
    let background = tcgetpgrp(stdin()).is_ok_and(|owner| owner != getpgrp());
    let interactive = stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal();
    let raw = (interactive && !background)
        .then(RawTerminal::enter)
        .transpose()?;
    if raw.is_some() {
        wire::send(&port, Kind::WindowSize, &window_size()?)?;
    }
    wire::send(&port, Kind::Start, &[])?;

    let sender = Arc::new(Mutex::new(port.try_clone()?));
    if raw.is_some() {
        let sender = sender.clone();
        thread::spawn(move || forward_resizes(&sender));
    }
    if background {
        send(&sender, Kind::Stdin, &[])?;
    } else {
        thread::spawn(move || forward_stdin(&sender));
    }

    loop {
        let (kind, bytes) = wire::receive(&port).context("it stopped before the command did")?;
        let written = match (kind, &bytes[..]) {
            (Kind::Stdout, _) => stdout().write_all(&bytes).and_then(|()| stdout().flush()),
            (Kind::Stderr, _) => stderr().write_all(&bytes),
            (Kind::Exit, &[status]) => return Ok(status),
            _ => bail!("the agent sent an unexpected {kind:?} frame"),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(KILLED_BY_SIGPIPE);
            }
            result => result.context("cannot write the command's output")?,
        }
    }
}

fn send(port: &Mutex<UnixStream>, kind: Kind, payload: &[u8]) -> io::Result<()> {
    wire::send(&*port.lock().expect("senders do not panic"), kind, payload)
}

fn forward_stdin(port: &Mutex<UnixStream>) -> io::Result<()> {
    let mut buffer = vec![0; wire::CHUNK];
    loop {
        let count = stdin().read(&mut buffer).unwrap_or(0);
        send(port, Kind::Stdin, &buffer[..count])?;
        if count == 0 {
            return Ok(());
        }
    }
}

fn forward_resizes(port: &Mutex<UnixStream>) -> io::Result<()> {
    let mut known = window_size()?;
    loop {
        thread::sleep(RESIZE_INTERVAL);
        let size = window_size()?;
        if size != known {
            send(port, Kind::WindowSize, &size)?;
            known = size;
        }
    }
}

fn window_size() -> io::Result<Vec<u8>> {
    let size = tcgetwinsize(stdout())?;
    Ok([size.ws_row.to_le_bytes(), size.ws_col.to_le_bytes()].concat())
}

/// Leaves line editing and Ctrl-C to the testbed's terminal until dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> io::Result<Self> {
        let saved = tcgetattr(stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
