//! Runs OCI hooks.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use oci_spec::runtime::{Hook, Hooks};
use runxc_error::{Error, Result, printable};
use runxc_spec::hooks::Stage;
use runxc_spec::{State, items};
use runxc_sys::signals;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// Runs a stage's hooks in this process's namespaces, up to the first that fails.
pub fn run(stage: Stage, hooks: &Hooks, state: &State) -> Result<()> {
    run_with(stage, hooks, |hook| {
        run_here(hook, state).map_err(|error| error.to_string())
    })
}

/// For the stages whose failures change nothing.
pub fn run_and_warn(stage: Stage, hooks: &Hooks, state: &State) {
    for (index, hook) in stage.of(hooks).iter().enumerate() {
        if let Err(error) = run_here(hook, state) {
            log::warn!("{}", failure(stage, index, hook, error));
        }
    }
}

pub fn run_with(
    stage: Stage,
    hooks: &Hooks,
    run: impl Fn(&Hook) -> Result<(), String>,
) -> Result<()> {
    let mut hooks = stage.of(hooks).iter().enumerate();
    hooks
        .try_for_each(|(index, hook)| run(hook).map_err(|error| failure(stage, index, hook, error)))
}

pub fn time_limit(hook: &Hook) -> Option<Duration> {
    hook.timeout()
        .map(|seconds| Duration::from_secs(seconds as u64))
}

fn failure(stage: Stage, index: usize, hook: &Hook, cause: impl std::fmt::Display) -> Error {
    let (stage, path) = (stage.name(), hook.path().display());
    Error::Failed(format!(
        "error running {stage} hook #{index} ({path}): {cause}"
    ))
}

fn run_here(hook: &Hook, state: &State) -> io::Result<()> {
    // Files, unlike pipes, stall neither side, whatever the hook reads or leaves running.
    let scratch = || io::Result::Ok(File::from(memfd_create("hook", MemfdFlags::CLOEXEC)?));
    let (mut input, mut output) = (scratch()?, scratch()?);
    input.write_all(&serde_json::to_vec(state)?)?;
    input.rewind()?;

    let mut command = Command::new(hook.path());
    if let [name, args @ ..] = items(hook.args()) {
        command.arg0(name).args(args);
    }
    if let Some(env) = hook.env() {
        command
            .env_clear()
            .envs(env.iter().filter_map(|entry| entry.split_once('=')));
    }
    command.current_dir(&state.bundle).stdin(input);
    command
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    // SAFETY: the closure only makes a system call.
    unsafe {
        command.pre_exec(|| {
            signals::unblock_all();
            Ok(())
        })
    };
    let mut child = command.spawn()?;

    if let Some(limit) = time_limit(hook) {
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let timeout = Timespec::try_from(limit).ok();
        if poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], timeout.as_ref())? == 0 {
            child.kill()?;
            child.wait()?;
            return Err(io::Error::other(format!(
                "it ran past its timeout of {limit:?}"
            )));
        }
    }
    let status = child.wait()?;
    if status.success() {
        return Ok(());
    }
    let mut text = Vec::new();
    output.rewind()?;
    output.take(4096).read_to_end(&mut text)?;
    let text = printable(String::from_utf8_lossy(&text).trim());
    Err(io::Error::other(format!("{status}, output: {text}")))
}
