//! Turns containerd's names for a process's streams into descriptors. Without a terminal the
//! proxy uses them itself, and no byte passes through the shim.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::protos::events::task::TaskIO;
use rustix::io::{fcntl_dupfd_cloexec, ioctl_fionbio};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Winsize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

/// How long containerd or a logging program gets to take up the output, or the last of it.
const PATIENCE: Duration = Duration::from_secs(10);

/// The shim's ends.
#[derive(Default)]
pub struct Streams {
    /// Keeps the input from ending when a client detaches.
    input_writer: Option<File>,
    /// Keep writes from failing while containerd restarts.
    output_readers: Vec<File>,
    terminal: Option<File>,
    copied: Option<oneshot::Receiver<()>>,
}

fn null() -> io::Result<[OwnedFd; 3]> {
    let null = OwnedFd::from(File::options().read(true).write(true).open("/dev/null")?);
    Ok([null.try_clone()?, null.try_clone()?, null])
}

impl Streams {
    /// Also returns the process's ends.
    pub async fn open(names: &TaskIO, namespace: &str, id: &str) -> Result<(Self, [OwnedFd; 3])> {
        let (mut own, mut ends) = (Self::default(), null()?);
        if !names.stdin.is_empty() {
            let what = || format!("cannot open {}", names.stdin);
            ends[0] = open_fifo(&names.stdin, false).with_context(what)?.into();
            own.input_writer = Some(open_fifo(&names.stdin, true).with_context(what)?);
        }
        if let Some((scheme @ ("binary" | "binary-v2"), program)) = names.stdout.split_once("://") {
            let logger = start_logger(program, scheme == "binary-v2", namespace, id).await;
            [ends[1], ends[2]] = logger.with_context(|| format!("cannot log to {program}"))?;
        } else {
            for (end, name) in ends[1..].iter_mut().zip([&names.stdout, &names.stderr]) {
                if !name.is_empty() {
                    let output = own.open_output(name).await;
                    *end = output
                        .with_context(|| format!("cannot open {name}"))?
                        .into();
                }
            }
        }
        if names.terminal {
            let terminal = own.put_terminal_before(ends);
            ends = terminal.context("cannot make a terminal")?;
        }
        Ok((own, ends))
    }

    async fn open_output(&mut self, name: &str) -> Result<File> {
        let path = match name.split_once("://") {
            None => name,
            Some(("fifo", path)) => path,
            Some(("file", path)) => {
                let path = unescape(path);
                fs::create_dir_all(Path::new(&path).with_file_name(""))?;
                return Ok(File::options().append(true).create(true).open(path)?);
            }
            Some((scheme, _)) => bail!("{scheme} is no known kind of stream"),
        };
        // A reader that came after the process had ended would wait for ever.
        let start = Instant::now();
        let writer = loop {
            match open_fifo(path, true) {
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {}
                opened => break Some(opened?),
            }
            if start.elapsed() > PATIENCE {
                break None;
            }
            sleep(start.elapsed() / 4 + Duration::from_millis(1)).await;
        };
        self.output_readers.push(open_fifo(path, false)?);
        Ok(writer.map_or_else(|| open_fifo(path, true), Ok)?)
    }

    /// It is raw: the guest's terminal does the editing.
    fn put_terminal_before(&mut self, [input, output, _]: [OwnedFd; 3]) -> Result<[OwnedFd; 3]> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags)?);
        pty::unlockpt(&master)?;
        let peer = pty::ioctl_tiocgptpeer(&master, flags)?;
        let mut settings = termios::tcgetattr(&peer)?;
        settings.make_raw();
        termios::tcsetattr(&peer, OptionalActions::Now, &settings)?;
        copy(input.into(), master.try_clone()?)?;
        self.copied = Some(copy(master.try_clone()?, output.into())?);
        self.terminal = Some(master);
        Ok([peer.try_clone()?, peer.try_clone()?, peer])
    }

    pub fn close_input(&mut self) {
        self.input_writer = None;
    }

    pub fn resize(&self, columns: u32, rows: u32) -> io::Result<()> {
        let cells = |count: u32| count.try_into().unwrap_or(u16::MAX);
        let size = Winsize {
            ws_row: cells(rows),
            ws_col: cells(columns),
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let mut terminal = self.terminal.iter();
        Ok(terminal.try_for_each(|terminal| termios::tcsetwinsize(terminal, size))?)
    }

    /// Once the process has ended, waits for the last of its terminal's output.
    pub async fn close(self) {
        if let Some(copied) = self.copied {
            let _ = timeout(PATIENCE, copied).await;
        }
    }
}

/// The call does not wait for the other end, but the result blocks.
fn open_fifo(path: &str, for_writing: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(!for_writing).write(for_writing);
    let fifo = options.custom_flags(libc::O_NONBLOCK).open(path)?;
    ioctl_fionbio(&fifo, false)?;
    Ok(fifo)
}

fn copy(mut source: File, mut sink: File) -> io::Result<oneshot::Receiver<()>> {
    let (done, copied) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        // Through a trait object, because splice would hold a pipe's lock while it waits.
        let _ = io::copy(&mut source as &mut dyn Read, &mut sink);
        done.send(())
    })?;
    Ok(copied)
}

fn unescape(path: &str) -> String {
    let escaped = path.replace('+', "%2B").replace('&', "%26");
    let escaped = escaped.replace('=', "%3D");
    let parts = form_urlencoded::parse(escaped.as_bytes());
    parts.map(|(text, _)| text).collect()
}

/// The program reads descriptors 3 and 4, and closes 5 when it is ready. A newer one writes a byte
/// there first, which tells its readiness from its crash.
async fn start_logger(
    location: &str,
    writes_byte: bool,
    namespace: &str,
    id: &str,
) -> Result<[OwnedFd; 2]> {
    let (program, query) = location.split_once('?').unwrap_or((location, ""));
    let (out, err, mut ready) = (io::pipe()?, io::pipe()?, io::pipe()?);
    {
        let mut command = Command::new(unescape(program));
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            command
                .arg(&*key)
                .args(Some(&*value).filter(|v| !v.is_empty()));
        }
        command.envs([("CONTAINER_ID", id), ("CONTAINER_NAMESPACE", namespace)]);
        command.stdin(Stdio::null());
        pass_from_3(&mut command, [out.0.into(), err.0.into(), ready.1.into()])?;
        command.spawn()?;
    }
    let word = spawn_blocking(move || ready.0.read(&mut [0]));
    let len = timeout(PATIENCE, word)
        .await
        .context("it did not get ready")???;
    ensure!(len > 0 || !writes_byte, "it ended before it was ready");
    Ok([out.1.into(), err.1.into()])
}

/// Gives a new process these as its descriptors 3 and up.
fn pass_from_3<const N: usize>(command: &mut Command, given: [OwnedFd; N]) -> io::Result<()> {
    // Above their new numbers, so that none overwrites another.
    let raised = given.iter().map(|fd| fcntl_dupfd_cloexec(fd, 3 + N as i32));
    let raised: Vec<_> = raised.collect::<Result<_, _>>()?;
    let place = move || {
        for (number, fd) in (3..).zip(&raised) {
            // SAFETY: the child is about to exec, and needs none of the descriptors replaced.
            if unsafe { libc::dup2(fd.as_raw_fd(), number) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: `place` neither allocates nor locks.
    unsafe { command.pre_exec(place) };
    Ok(())
}

#[test]
fn only_percent_signs_escape_in_a_path() {
    assert_eq!(unescape("/a%20b+c&d=e"), "/a b+c&d=e");
}
