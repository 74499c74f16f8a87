//! Forks a process, sets it up, and holds it just short of its command.

mod command;
mod control;
mod credentials;
mod reaper;
mod stdio;

use std::convert::Infallible;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use runxc_protocol::{Exit, Process, Seccomp};
use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use self::command::Command;
use self::control::{Control, Report};
use self::stdio::ChildEnds;
pub use self::stdio::{Endpoint, Kind, Streams, resize};
use crate::sys::{self, check};

const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

pub struct Launch<'a> {
    pub process: &'a Process,
    pub seccomp: Option<&'a Seccomp>,
    pub personality: Option<u32>,
    /// Each takes the place of the descriptor of its number.
    pub listeners: &'a [(u32, OwnedFd)],
}

/// Gives the process its terminal, if it is to have one, and returns the device's path.
pub type OpenTerminal<'a> = &'a mut dyn FnMut() -> Result<Option<PathBuf>>;

/// Killed and reaped when dropped.
pub struct Child {
    pid: Pid,
    pidfd: OwnedFd,
}

/// Holds a child back from its command.
pub struct Gate(Control);

/// `enter` runs in the child, and takes it into the container. It must call its argument once the
/// container's /dev is in place, and must take no lock: another thread may have held it at the fork.
pub fn spawn(
    launch: &Launch,
    enter: impl FnOnce(OpenTerminal) -> Result<()>,
) -> Result<(Child, Streams, Gate)> {
    let (mut streams, ends) =
        stdio::prepare(launch.process, launch.listeners).context("create the pipes")?;
    let (control, mut child_control) = Control::pair()?;
    // SAFETY: the child uses system calls and the allocator, which glibc's fork leaves usable, and
    // never returns from this function.
    let pid = check(unsafe { libc::fork() }).context("fork")?;
    let Some(pid) = Pid::from_raw(pid as i32) else {
        let Err(error) = run_child(launch, ends, &mut child_control, enter);
        child_control.fail(&sys::describe(&error));
        sys::exit(1);
    };
    drop((ends, child_control));
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    let child = Child { pid, pidfd };
    loop {
        match control.receive()? {
            Some(Report::Terminal { master, slave }) => streams.add_terminal(master, slave)?,
            Some(Report::Ready) => return Ok((child, streams, Gate(control))),
            Some(Report::Failed(reason)) => bail!(reason),
            None => match child.wait()? {
                Exit::Signal(9) => bail!("the process was killed early (memory limit too low?)"),
                exit => bail!("the process ended early, with status {}", exit.status()),
            },
        }
    }
}

fn run_child(
    launch: &Launch,
    mut ends: ChildEnds,
    control: &mut Control,
    enter: impl FnOnce(OpenTerminal) -> Result<()>,
) -> Result<Infallible> {
    let process = launch.process;
    reset_signals();
    rustix::process::setsid()?;
    if let Some(score) = process.oom_score_adj {
        sys::set("/proc/self/oom_score_adj", score)?;
    }
    enter(&mut || {
        ends.open_terminal(process, control)
            .context("open a terminal")
    })?;
    ends.install(control).context("arrange the descriptors")?;
    if process.args.is_empty() {
        reaper::make_room();
        control.wait_at_gate()?;
        reaper::run();
    }
    let environment = command::environment(process)?;
    rustix::process::umask(Mode::from_raw_mode(process.umask.unwrap_or(0o022)));
    credentials::tune(launch)?;

    // Only the user, or only root, may be able to enter the directory.
    let cwd = Path::new(OsStr::from_bytes(&process.cwd));
    let entered = rustix::process::chdir(cwd).is_ok();
    // Without no_new_privs, a filter takes a capability that is about to go.
    if !process.no_new_privileges {
        credentials::filter_system_calls(launch.seccomp)?;
    }
    credentials::assume(process)?;
    if !entered {
        rustix::process::chdir(cwd)
            .with_context(|| format!("chdir to cwd ({cwd:?}) set in config.json failed"))?;
    }
    let command = Command::find(process, environment)?;
    control.wait_at_gate()?;
    if process.no_new_privileges {
        credentials::filter_system_calls(launch.seccomp)?;
    }
    // As with runc, the container has started by now, so this goes to its own stderr.
    let message = sys::describe(&command.execute()) + "\n";
    // SAFETY: descriptor 2 was installed above and stays open.
    let _ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(2) }, message.as_bytes());
    sys::exit(1)
}

/// The first process of a namespace gets no signal that it has no handler for, yet a container
/// that was never started can be stopped. execve(2) drops these handlers.
fn reset_signals() {
    extern "C" fn end(signal: i32) {
        sys::exit(128 + signal);
    }
    // SAFETY: the handler only calls _exit, which is async-signal-safe.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        for signal in ENDING_SIGNALS {
            libc::signal(signal, end as *const () as libc::sighandler_t);
        }
    }
}

/// Sends any signal, the real-time ones that libc keeps for itself among them.
pub fn signal(pidfd: BorrowedFd, signal: i32) -> io::Result<()> {
    let (fd, no_info) = (pidfd.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
    // SAFETY: the only pointer is null, which the call allows.
    check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal, no_info, 0) }).map(drop)
}

impl Gate {
    /// Returns once the command runs, so that a signal sent next reaches it.
    pub fn open(self) -> Result<()> {
        self.0.open_gate().context("container not running")?;
        match self.0.receive() {
            Ok(Some(Report::Failed(reason))) => bail!(reason),
            _ => Ok(()),
        }
    }
}

impl Child {
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub fn wait(&self) -> io::Result<Exit> {
        let status = retry_on_intr(|| waitid(WaitId::PidFd(self.as_fd()), WaitIdOptions::EXITED))?;
        let status = status.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(match status.terminating_signal() {
            Some(signal) => Exit::Signal(signal as u8),
            None => Exit::Code(status.exit_status().unwrap_or(0) as u8),
        })
    }

    /// Does nothing if the child was reaped already.
    pub fn kill(&self) {
        if signal(self.as_fd(), libc::SIGKILL).is_ok() {
            let _ = self.wait();
        }
    }
}

/// Readable once the child has ended.
impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
