//! The end of a creation whose container has run before, in another VM.

use runxc_vmm::Snapshot;

use super::create::Creation;
use crate::config::Plan;
use crate::error::{Error, Result};
use crate::launch::Director;
use crate::manifest::Manifest;
use crate::monitor::{Client, TIME_LIMIT};
use crate::stand_in::Origin;
use crate::store::Lock;
use crate::{Container, Status, trace};

/// In the state of a container that a migration has handed to this host.
pub const RECEIVED: &str = "io.runxc.received";

pub struct Arrival<'a> {
    pub manifest: &'a Manifest,
    /// `None` for a migration.
    pub snapshot: Option<&'a Snapshot>,
    /// Comes before anything is made.
    pub check: &'a dyn Fn(&Plan) -> Result<()>,
    /// Comes once the container has its namespaces and its record.
    pub prepare: &'a dyn Fn(&mut Container, &Lock) -> Result<()>,
    /// Fills the blank VM, which has its files and taps. The guest runs once this succeeds.
    pub fill: &'a mut dyn FnMut(&Client) -> Result<()>,
}

impl Arrival<'_> {
    pub fn origin(&self) -> Origin {
        match self.snapshot {
            Some(_) => Origin::Snapshot,
            None => Origin::Migration,
        }
    }

    /// What the guest would otherwise find out only once it runs.
    pub fn check_plan(&self, plan: &Plan) -> Result<()> {
        const MAX_HOSTNAME: usize = 64;
        if (plan.guest.hostname.as_ref()).is_some_and(|name| name.len() > MAX_HOSTNAME) {
            let problem = format!("it is longer than {MAX_HOSTNAME} bytes");
            return Err(Error::invalid("hostname", problem));
        }
        (self.check)(plan)
    }
}

impl Creation<'_> {
    /// The stand-in starts the guest, so that one which has run is not lost with this process.
    pub(super) fn arrive(&mut self, director: &Director, arrival: Arrival) -> Result<()> {
        let (container, lock) = (&mut self.container, &self.lock);
        container.repeat_updates()?;
        (arrival.prepare)(container, lock)?;
        let monitor = Client::connect(&container.folder.monitor_socket(), TIME_LIMIT)?;

        // Written now, so that a full disk shows while the source can still go on.
        let mut running = container.record.clone();
        (running.status, running.departing) = (Status::Running, Vec::new());
        let has_moved = arrival.origin() == Origin::Migration;
        if has_moved {
            running.annotations.insert(RECEIVED.into(), "true".into());
        }
        let staged = container.folder.stage(&running, lock)?;
        trace::step("ready to be filled");
        (arrival.fill)(&monitor)?;

        // A container that certainly never ran here is removed, and can run on at its source.
        monitor.hold()?;
        drop(monitor);
        staged.publish()?;
        self.release(director)?;
        (self.container.record, self.must_stay) = (running, has_moved);
        director.done()?;
        trace::step("container running");
        Ok(())
    }
}
