//! Gives a clone what it must not share with the others of its template.

use std::time::Instant;

use runxc_error::{Context, Error, Result};
use runxc_ipc::messages::monitor::{Answer, Command};
use runxc_protocol::{self as protocol, Progress, Task};

use super::guest::{Hurried, late_or_failed};
use super::{Client, TIME_LIMIT, nonsense, too_old};

impl Client {
    /// Gives the guest a random seed, and the time. The kernel draws its boot ID and its network
    /// secrets at their first use, so call this once, before the guest has a network or a container.
    pub fn renew(&self) -> Result<()> {
        let (Answer::Microseconds(clock_lag_us), _) = self.command(&Command::ClockLag, None)?
        else {
            return Err(nonsense());
        };
        let seed = runxc_sys::random().context("cannot get random bytes")?;
        let task = Task::Renew { seed, clock_lag_us };
        let (stream, deadline) = (&self.guest(TIME_LIMIT)?, Instant::now() + TIME_LIMIT);
        let mut connection = Hurried { stream, deadline };
        let sent = protocol::send(&mut connection, &task);
        match sent.and_then(|()| protocol::receive(&mut connection)) {
            Ok(Progress::Done) => Ok(()),
            Ok(Progress::Failed(failure)) => Err(Error::flatten(failure)),
            Ok(Progress::Unsupported) => Err(too_old("guest-init", &task.feature())),
            Ok(_) => Err(nonsense()),
            Err(error) => Err(match late_or_failed(error, TIME_LIMIT) {
                Error::NotRunning => self.exit().map_or(Error::NotRunning, Error::from),
                other => other,
            }),
        }
    }
}
