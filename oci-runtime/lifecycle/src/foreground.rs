//! Stays with a proxy, as `run` and `exec` do without `--detach`.

use std::io::stdin;

use runxc_error::{Context, Result};
use runxc_sys::{fork, signals};
use rustix::process::{self, Pid, WaitOptions};
use rustix::termios::{self, OptionalActions, Termios};

/// Holds signals back until there is a proxy to pass them to.
pub struct Foreground(signals::Blocked);

impl Foreground {
    /// Call this before the proxy is made, so that it becomes this process's child.
    pub fn begin() -> Result<Self> {
        process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")?;
        // SAFETY: the default action runs no code. Were SIGCHLD ignored, no status would be kept.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        Ok(Self(signals::block_all()))
    }

    /// Passes signals on until the proxy exits, and returns its status. With `terminal`, the
    /// caller's terminal is in raw mode meanwhile.
    pub fn wait(&self, proxy: i32, terminal: bool) -> Result<u8> {
        let _raw = terminal.then(RawMode::enter);
        let proxy = Pid::from_raw(proxy).ok_or(runxc_error::Error::NotRunning)?;
        loop {
            let ended = process::waitpid(Some(proxy), WaitOptions::NOHANG);
            if let Some((_, status)) = ended.context("cannot wait for the container")? {
                // It passes on every signal that it can catch, and reports its own faults.
                if let Some(signal) = status.terminating_signal().map(signals::Name) {
                    log::error!("the proxy was killed by {signal}");
                }
                return Ok(fork::shell_status(status));
            }
            let received = self.0.next();
            let is_ours = received.signal == libc::SIGCHLD && !received.from_process;
            if let Some(signal) = signals::from_number(received.signal).filter(|_| !is_ours) {
                // It fails only for a proxy that has ended.
                let _ = process::kill_process(proxy, signal);
            }
        }
    }
}

impl Drop for Foreground {
    /// Reaps a monitor that has ended.
    fn drop(&mut self) {
        while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
    }
}

struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let saved = termios::tcgetattr(stdin()).ok()?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails for a terminal that has hung up.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
