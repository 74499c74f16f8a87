//! Starts a VM that has been filled, and gives it this host's network, time and streams.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use runxc_error::{Context, Error, Result};
use runxc_monitor::{self as monitor, Client, Patience, TIME_LIMIT};
use runxc_network::Watcher;
use runxc_protocol::{Identity, Request, Task};
use runxc_sys::report::complain;
use serde::{Deserialize, Serialize};

use crate::setup::SetupPeer;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Giving up on an `Attach` that the guest then carries out would kill the container.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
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
    pub setup: &'a SetupPeer,
}

impl TakeOver<'_> {
    /// Returns the container's connection.
    pub fn run(&self, id: &str, hostname: Option<String>) -> Result<UnixStream> {
        self.insist(|| self.monitor.resume())?;
        self.setup.step("guest resumed");
        if let Some(watcher) = self.network {
            watcher.change(|options| options.is_arriving = false);
            match watcher.sync().map_err(Error::flatten) {
                // The guest has the source's settings, and the next change brings another try.
                Err(error) if self.origin == Origin::Migration => complain(error),
                synced => synced?,
            }
            self.setup.step("network set");
        }
        if self.origin == Origin::Snapshot {
            let refresh = Task::RefreshFiles { id: id.into() };
            match self.monitor.perform(&refresh, Patience::AMPLE) {
                Ok(true) => self.setup.step("files checked"),
                Ok(false) => self.setup.warn(
                    "this container was started by a runxc that cannot tell whether its files \
                     have changed since the checkpoint; restart the container to get that check"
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
            let request = attachment(id.into(), hostname.clone())?;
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

/// The request that takes a container over in a copy of its VM. Send it at once: it has the time.
pub fn attachment(id: String, hostname: Option<String>) -> Result<Request> {
    let arrival = Identity {
        seed: runxc_sys::random().context("cannot get random bytes")?,
        now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        hostname,
    };
    Ok(Request::Attach { id, arrival })
}
