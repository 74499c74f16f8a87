//! Running other programs without touching xtask's own stdin and stdout.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, geteuid, getpid, getppid, set_parent_process_death_signal};

pub trait Run {
    /// Runs to success, with all output on stderr.
    fn run(&mut self) -> Result<()>;
    /// Runs to success and returns stdout.
    fn read(&mut self) -> Result<String>;
    /// Has the kernel kill the program when the calling thread ends, however it ends.
    fn die_with_parent(&mut self) -> &mut Self;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(io::stderr()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let program = self.get_program().display().to_string();
        let output = self
            .stdin(Stdio::null())
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        ensure!(
            output.status.success(),
            "{program} failed ({})",
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn die_with_parent(&mut self) -> &mut Self {
        let parent = getpid();
        let arm = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(())
        };
        // SAFETY: the closure makes two system calls and neither allocates nor locks.
        unsafe { self.pre_exec(arm) }
    }
}

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if geteuid().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// A shell script that stops at its first error. Arguments added later are `$1` and up.
pub fn script(text: &str) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", text, "xtask"]);
    shell
}

/// Cargo in the checkout, as if typed there.
pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(crate::paths::checkout());
    // Build scripts that watch these would rerun whenever xtask and the user take turns.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The number that a shell would report.
pub fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1) as u8
}
