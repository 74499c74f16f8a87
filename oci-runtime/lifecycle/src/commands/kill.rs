use std::time::Duration;

use runxc_error::{Context, Error, Result, Status};
use runxc_monitor::{Client, Patience, loss_warning};
use runxc_protocol::Request;
use runxc_sandbox::kill_and_wait;
use runxc_sys::signals;
use rustix::process::Signal;

use crate::container::Container;

/// How long a proxy gets to pass on the output of a container that has ended.
pub(super) const GRACE: Duration = Duration::from_secs(2);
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
        let proxy = self.proxy()?;
        let request = Request::Signal {
            id: self.guest_name(),
            signal,
            all,
        };
        match signals::from_number(signal) {
            _ if signal == 0 => Ok(()),
            Some(Signal::KILL) => self.stop(),
            // The proxy passes it on, so a guest that hangs cannot hold up the engine's `stop`.
            Some(signal) if !all && signal != Signal::STOP => {
                proxy.signal(signal).context("cannot signal the container")
            }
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
        // One that was handed over has written them already, and one that is arriving has no guest.
        if !matches!(self.status(), Status::Creating | Status::Stopped)
            && !self.record.is_handed_over
            && !self.record.is_arriving
        {
            let monitor = Client::connect(&self.dir.monitor_socket(), Patience::BRIEF.idle);
            let ends_within = |limit| self.stops_within(limit);
            match monitor.and_then(|monitor| monitor.kill_container(self.guest_name(), ends_within))
            {
                Ok(()) => _ = self.stops_within(GRACE),
                // The VM may have gone, with the container, before the answer was out.
                Err(_) if self.stops_within(GRACE) => {}
                Err(error) => log::warn!("{}", loss_warning(&self.record.id, &error)),
            }
        }
        self.end_proxy()
    }

    /// The monitor ends with the last of its proxies, and the guest ends a container whose
    /// proxy has gone.
    fn end_proxy(&self) -> Result<()> {
        self.thaw_host()?;
        self.record.proxy.map_or(Ok(()), kill_and_wait)
    }
}
