//! Running programs with a time limit.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tempfile::NamedTempFile;

use crate::support::{TIME_LIMIT, back_off};

/// How much of each stream a failure shows.
const SHOWN_BYTES: usize = 8192;

/// A bash script on the host that stops at its first error. Arguments are `$1` and up.
pub fn sh(script: &str) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", script, "sh"]);
    shell
}

/// Ways to run a [`Command`]. Output goes to files, so a daemon that keeps them holds nobody up.
pub trait Run {
    /// Starts in the background, with a pipe for stdin.
    fn start(&mut self) -> Running;

    /// Runs to the end, with no input.
    #[track_caller]
    fn run(&mut self) -> Output {
        self.start().wait()
    }

    #[track_caller]
    fn run_within(&mut self, limit: Duration) -> Output {
        self.start().wait_within(limit)
    }

    #[track_caller]
    fn run_with_input(&mut self, input: impl Into<Vec<u8>>) -> Output {
        let mut running = self.start();
        let (mut stdin, input) = (running.take_stdin(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        running.wait()
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        let log = || NamedTempFile::with_prefix("runxc-log-").expect("cannot make a log file");
        let append = |log: &NamedTempFile| File::options().append(true).open(log).unwrap();
        let (stdout, stderr) = (log(), log());
        let command = format!("{self:?}");
        let child = self
            .stdin(Stdio::piped())
            .stdout(append(&stdout))
            .stderr(append(&stderr))
            .spawn();
        match child {
            Ok(child) => Running {
                command,
                child,
                stdout,
                stderr,
            },
            Err(error) => panic!("cannot run {command}: {error}"),
        }
    }
}

/// A program in the background. It is killed when dropped.
pub struct Running {
    command: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Hands over the pipe to the program's stdin. Dropping it ends the input.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin was already taken")
    }

    /// What has been written to stdout so far.
    pub fn stdout(&self) -> String {
        self.so_far(-1).stdout
    }

    /// What has been written to stderr so far.
    pub fn stderr(&self) -> String {
        self.so_far(-1).stderr
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("cannot wait").is_some()
    }

    /// Waits until stdout or stderr holds `text`. Panics if the program ends first.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let start = Instant::now();
        loop {
            let over = self.has_ended() || start.elapsed() > TIME_LIMIT;
            let output = self.so_far(-1);
            if output.stdout.contains(text) || output.stderr.contains(text) {
                return;
            }
            assert!(!over, "never printed {text:?}: {output}");
            back_off(start);
        }
    }

    /// Closes stdin and waits for the end.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.wait_within(TIME_LIMIT)
    }

    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> Output {
        match self.try_wait_within(limit) {
            Some(output) => output,
            None => panic!("still running after {limit:?}: {}", self.so_far(-1)),
        }
    }

    pub(crate) fn try_wait_within(&mut self, limit: Duration) -> Option<Output> {
        drop(self.child.stdin.take());
        let start = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().expect("cannot wait") {
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                return Some(self.so_far(code.unwrap_or(-1)));
            }
            let left = Timespec::try_from(limit.checked_sub(start.elapsed())?).ok()?;
            let exit = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()).ok()?;
            let _ = poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&left));
        }
    }

    fn so_far(&self, status: i32) -> Output {
        let read = |log| fs::read(log).expect("cannot read a log file");
        let stdout_bytes = read(&self.stdout);
        Output {
            command: self.command.clone(),
            status,
            stdout: String::from_utf8_lossy(&stdout_bytes).into_owned(),
            stderr: String::from_utf8_lossy(&read(&self.stderr)).into_owned(),
            stdout_bytes,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Only a container's own stderr says why its VM has died under an `exec`.
        if thread::panicking()
            && let Ok(said @ [_, ..]) = fs::read(&self.stderr).as_deref()
        {
            eprintln!("{} said:\n{}", self.command, String::from_utf8_lossy(said));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a clean-up command. It may run during a panic, so it does not fail the test.
pub(crate) fn clean_up(command: &mut Command) {
    if command.start().try_wait_within(TIME_LIMIT).is_none() {
        eprintln!("clean-up hangs: {command:?}");
    }
}

/// How a program ended. `Display` shows all of it, for assertion messages.
#[must_use = "check it, with `ok()` if nothing else"]
pub struct Output {
    command: String,
    /// As a shell reports it: 128 and the number for a signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
}

impl Output {
    /// Asserts success, and returns stdout without its last newlines.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits_with(0)
    }

    /// Asserts the status, and returns stdout without its last newlines.
    #[track_caller]
    pub fn exits_with(&self, status: i32) -> String {
        assert!(self.status == status, "expected status {status}: {self}");
        self.stdout.trim_end_matches('\n').to_owned()
    }

    /// Asserts failure, with `text` on stderr.
    #[track_caller]
    pub fn fails_with(&self, text: &str) {
        let as_expected = self.status != 0 && self.stderr.contains(text);
        assert!(as_expected, "expected an error with {text:?}: {self}");
    }

    /// Asserts success, and parses stdout.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.ok()) {
            Ok(value) => value,
            Err(error) => panic!("not JSON ({error}): {self}"),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let command = &self.command[..self.command.floor_char_boundary(SHOWN_BYTES)];
        writeln!(f, "{command}\nstatus: {}", self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let cut = text.floor_char_boundary(text.len().saturating_sub(SHOWN_BYTES));
            let dots = if cut > 0 { "..." } else { "" };
            writeln!(f, "--- {name}\n{dots}{}", &text[cut..])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_output_and_status_arrive() {
        let output = sh("cat; echo oops >&2; kill -9 $$").run_with_input("hi\n");
        assert_eq!(output.exits_with(137), "hi");
        output.fails_with("oops");
    }

    #[test]
    #[should_panic(expected = "still running")]
    fn a_hang_fails() {
        sh("exec sleep 60")
            .run_within(Duration::from_millis(50))
            .ok();
    }

    #[test]
    #[should_panic(expected = "never printed")]
    fn waiting_for_output_ends_with_the_program() {
        sh("echo other").start().wait_for("ready");
    }
}
