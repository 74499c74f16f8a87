//! Running other programs without touching the caller's stdin and stdout.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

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

/// Git in `dir`, blind to the user's settings and to any repository above it.
pub(crate) fn git_in(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(dir);
    git.env("GIT_CEILING_DIRECTORIES", dir.parent().unwrap_or(dir));
    git.env("GIT_CONFIG_GLOBAL", "/dev/null");
    git.env("GIT_CONFIG_NOSYSTEM", "1");
    git.env_remove("GIT_DIR").env_remove("GIT_INDEX_FILE");
    git.args(["-c", "user.name=runxc", "-c", "user.email=runxc@localhost"]);
    git.args(["-c", "gc.auto=0"]);
    git
}
