//! The part of xtask that runs inside the testbed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;
use rustix::process::{Pid, PidfdFlags, ioctl_tiocsctty, pidfd_open, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::wire::{self, Kind};
use crate::command::exit_code;

/// The agent's ends of the command's stdio.
struct Streams {
    input: File,
    outputs: Vec<(Kind, File)>,
}

/// Runs one command for the xtask outside, which then stops the machine.
pub fn serve() -> Result<u8> {
    let _idle_vm = super::cpus::start_second()?;
    let port = open_port()?;
    wire::send(&port, Kind::Ready, &[])?;
    let (mut argv, mut window) = (Vec::new(), None);
    loop {
        match wire::receive(&port)? {
            (Kind::Argument, word) => argv.push(OsString::from_vec(word)),
            (Kind::WindowSize, size) => window = Some(size),
            (Kind::Start, _) => break,
            (kind, _) => bail!("unexpected {kind:?} frame"),
        }
    }

    let mut command = Command::new(argv.first().context("no command")?);
    command.args(&argv[1..]).env_clear();
    let Streams { input, outputs } = match window {
        Some(size) => attach_terminal(&mut command, &size)?,
        None => attach_pipes(&mut command)?,
    };
    let mut child = command.spawn()?;
    drop(command);

    let incoming = port.try_clone()?;
    thread::spawn(move || forward_input(&incoming, input));
    forward_output(&port, &child, outputs)?;
    wire::send(&port, Kind::Exit, &[exit_code(child.wait()?)])?;
    loop {
        thread::park();
    }
}

fn open_port() -> Result<File> {
    if std::path::Path::new("/sys/module/e1000").exists() {
        let port = std::net::TcpStream::connect(super::bochs::AGENT_PORT)?;
        port.set_nodelay(true)?;
        return Ok(OwnedFd::from(port).into());
    }
    let port = fs::read_dir("/sys/class/virtio-ports")?
        .next()
        .context("no serial port")??;
    let path = std::path::Path::new("/dev").join(port.file_name());
    Ok(File::options().read(true).write(true).open(path)?)
}

fn attach_pipes(command: &mut Command) -> Result<Streams> {
    let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
    command
        .stdin(stdin.0)
        .stdout(stdout.1)
        .stderr(stderr.1)
        .process_group(0);
    let file = |end: OwnedFd| File::from(end);
    Ok(Streams {
        input: file(stdin.1.into()),
        outputs: vec![
            (Kind::Stdout, file(stdout.0.into())),
            (Kind::Stderr, file(stderr.0.into())),
        ],
    })
}

fn attach_terminal(command: &mut Command, size: &[u8]) -> Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(openpt(flags)?);
    unlockpt(&master)?;
    resize(&master, size)?;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    command
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal.try_clone()?);
    let take_control = move || Ok(setsid().and_then(|_| ioctl_tiocsctty(&terminal))?);
    // SAFETY: the closure makes two system calls and neither allocates nor locks.
    unsafe { command.pre_exec(take_control) };
    Ok(Streams {
        input: master.try_clone()?,
        outputs: vec![(Kind::Stdout, master)],
    })
}

fn resize(terminal: &File, size: &[u8]) -> Result<()> {
    let &[r0, r1, c0, c1] = size else {
        bail!("bad window size")
    };
    let (ws_row, ws_col) = (u16::from_le_bytes([r0, r1]), u16::from_le_bytes([c0, c1]));
    Ok(tcsetwinsize(
        terminal,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?)
}

fn forward_input(port: &File, mut input: File) -> Result<()> {
    loop {
        match wire::receive(port)? {
            (Kind::WindowSize, size) => resize(&input, &size)?,
            (_, bytes) if bytes.is_empty() => return Ok(()),
            (_, bytes) => input.write_all(&bytes)?,
        }
    }
}

/// Forwards output until the command ends. Daemons that it leaves may keep the streams open.
fn forward_output(port: &File, child: &Child, mut outputs: Vec<(Kind, File)>) -> Result<()> {
    let exit = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let mut buffer = vec![0; wire::CHUNK];
    loop {
        let mut watched = vec![PollFd::new(&exit, PollFlags::IN)];
        watched.extend(
            outputs
                .iter()
                .map(|(_, file)| PollFd::new(file, PollFlags::IN)),
        );
        poll(&mut watched, None)?;
        match watched.iter().position(|fd| !fd.revents().is_empty()) {
            Some(0) => break,
            Some(place) => {
                // The stream that was served goes to the back, so neither starves the other.
                let (kind, mut file) = outputs.remove(place - 1);
                if let Ok(count @ 1..) = file.read(&mut buffer) {
                    wire::send(port, kind, &buffer[..count])?;
                    outputs.push((kind, file));
                }
            }
            None => {}
        }
    }
    for (kind, mut file) in outputs {
        // A terminal reports less than it holds; a daemon may write for ever.
        let mut budget = ioctl_fionread(&file)? as usize + 4 * wire::CHUNK;
        while budget > 0
            && poll(
                &mut [PollFd::new(&file, PollFlags::IN)],
                Some(&Timespec::default()),
            )? > 0
        {
            let Ok(count @ 1..) = file.read(&mut buffer) else {
                break;
            };
            wire::send(port, kind, &buffer[..count])?;
            budget = budget.saturating_sub(count);
        }
    }
    Ok(())
}
