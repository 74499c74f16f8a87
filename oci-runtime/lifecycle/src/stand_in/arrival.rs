//! Starts a VM that has been filled, and gives it this host's network, time and streams.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use runxc_protocol::Task;

use crate::error::{Error, Result};
use crate::launch::Helper;
use crate::manifest;
use crate::monitor::{self, Client, Patience, TIME_LIMIT};
use crate::network::Watcher;
use crate::report::complain;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Giving up on an `Attach` that the guest then carries out would kill the container.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// The container stays frozen until the last step, so a failure loses nothing.
    Snapshot,
    /// Its source has given it up, so no failure may end it.
    Migration,
}

pub struct TakeOver<'a> {
    pub origin: Origin,
    pub monitor: &'a Client,
    pub network: Option<&'a Watcher>,
    pub helper: &'a Helper,
}

impl TakeOver<'_> {
    /// Returns the container's connection.
    pub fn run(&self, id: &str, hostname: Option<String>) -> Result<UnixStream> {
        self.insist(|| self.monitor.resume())?;
        self.helper.step("guest resumed");
        if let Some(watcher) = self.network {
            watcher.change(|options| options.is_arriving = false);
            match watcher.sync().map_err(Error::flatten) {
                // The guest has the source's settings, and the next change brings another try.
                Err(error) if self.origin == Origin::Migration => complain(error),
                synced => synced?,
            }
            self.helper.step("network set");
        }
        if self.origin == Origin::Snapshot {
            let refresh = Task::RefreshFiles { id: id.into() };
            match self.monitor.perform(&refresh, Patience::AMPLE) {
                Ok(true) => self.helper.step("files checked"),
                Ok(false) => self.helper.warn(
                    "this container was started by a runxc that cannot tell whether its files \
                     have changed since the checkpoint"
                        .into(),
                ),
                Err(error) => return Err(self.monitor.explain(error)),
            }
        }
        let limit = match self.origin {
            Origin::Snapshot => TIME_LIMIT,
            Origin::Migration => FOR_EVER,
        };
        self.insist(|| {
            let mut connection = self.monitor.guest(limit)?;
            let request = manifest::attachment(id.into(), hostname.clone())?;
            let start = Instant::now();
            let answer = monitor::call(&mut connection, &request);
            answer.map_err(|error| match start.elapsed() < limit {
                true => self.monitor.explain(error),
                false => Error::Failed(format!("{error}, and the container may have run")),
            })?;
            Ok(connection)
        })
    }

    /// After a migration, a step is tried for as long as there is a VM. It may be waiting for a file
    /// lock that somebody took on the way.
    fn insist<T>(&self, step: impl Fn() -> Result<T>) -> Result<T> {
        let mut reported = String::new();
        loop {
            match step() {
                Err(error) if self.origin == Origin::Migration && !self.monitor.has_ended() => {
                    let message = format!("the container has moved here, and waits: {error}");
                    if message != reported {
                        complain(&message);
                        reported = message;
                    }
                    thread::sleep(RETRY_PAUSE);
                }
                result => return result,
            }
        }
    }
}
