use std::time::Duration;

use runxc_protocol::Request;
use rustix::process::Signal;

use crate::error::{Context, Error, Result};
use crate::monitor::{Client, Patience, loss_warning};
use crate::sys::process::Process;
use crate::sys::signals;
use crate::{Container, Status};

/// How long a stand-in gets to pass on the output of a container that has ended.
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
            Some(Signal::KILL) => self.stop(),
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

    /// Kills the container, within a bounded time. A guest that answers first gets to write its files
    /// back, and to pass on its output.
    pub(super) fn stop(&self) -> Result<()> {
        self.thaw_host()?;
        // One that was handed over has written them already.
        if !matches!(self.status(), Status::Creating | Status::Stopped)
            && !self.record.is_handed_over
        {
            let monitor = Client::connect(&self.folder.monitor_socket(), Patience::BRIEF.idle);
            let ends_within = |limit| self.stops_within(limit);
            match monitor.and_then(|monitor| monitor.kill_container(self.guest_name(), ends_within))
            {
                Ok(()) => _ = self.stops_within(GRACE),
                // The VM may have gone, with the container, before the answer was out.
                Err(_) if self.stops_within(GRACE) => {}
                Err(error) => log::warn!("{}", loss_warning(&self.record.id, &error)),
            }
        }
        self.end_stand_in()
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
