use std::time::Duration;

use runxc_protocol::Request;
use rustix::process::Signal;

use crate::error::{Context, Error, Result};
use crate::sys::process::Process;
use crate::sys::signals;
use crate::{Container, Status};

/// How long a guest gets to kill a container itself, which keeps the output that is on its way.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How long the host's kernel may take to end a process. It may have a VM's memory to free.
const DYING: Duration = Duration::from_secs(60);
const SIGNAL_LIMIT: Duration = Duration::from_secs(10);

impl Container {
    /// Signals the container's first process, or all of them. SIGKILL needs no help from the guest.
    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        if !(0..=64).contains(&signal) {
            return Err(Error::invalid(
                "signal",
                format!("{signal} is not between 0 and 64"),
            ));
        }
        let status = self.status();
        if status == Status::Stopped {
            return if all { Ok(()) } else { Err(Error::NotRunning) };
        }
        let stand_in = self.stand_in()?;
        let request = Request::Signal {
            id: self.guest_name(),
            signal,
            all,
        };
        match signals::from_number(signal) {
            _ if signal == 0 => Ok(()),
            Some(Signal::KILL) => {
                self.thaw_host()?;
                let asked = status != Status::Creating && self.ask(&request, GRACE).is_ok();
                if asked && stand_in.ends_within(GRACE) {
                    return Ok(());
                }
                self.end_stand_in()
            }
            // The stand-in passes it on, so a guest that hangs cannot hold up the engine's `stop`.
            Some(signal) if !all && signal != Signal::STOP => stand_in
                .signal(signal)
                .context("cannot signal the container"),
            _ => match self.while_thawed(|| self.ask(&request, SIGNAL_LIMIT)) {
                // The signal ended the container before the answer was out.
                Ok(_) | Err(Error::NotRunning) => Ok(()),
                Err(error) => Err(error),
            },
        }
    }

    /// The monitor ends with the last of its stand-ins, and the guest ends a container whose
    /// stand-in has gone.
    pub(super) fn end_stand_in(&self) -> Result<()> {
        self.thaw_host()?;
        self.record.stand_in.map_or(Ok(()), end)
    }
}

pub(super) fn end(process: Process) -> Result<()> {
    process
        .signal(Signal::KILL)
        .context(format_args!("cannot kill process {}", process.pid))?;
    match process.ends_within(DYING) {
        true => Ok(()),
        false => Err(Error::Failed(format!(
            "process {} outlived SIGKILL",
            process.pid
        ))),
    }
}
