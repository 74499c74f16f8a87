//! `restore`, and the end of any creation whose container has run before.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use runxc_error::{Context, Error, Result, Status};
use runxc_monitor::Source;
use runxc_sandbox::{Incoming, Manifest, Offer, Origin, Sandbox, SetupChannel, Storage};
use runxc_spec::Plan;
use runxc_sys::trace;
use runxc_vmm::Snapshot;

use super::checkpoint::SNAPSHOT;
use super::create::Creation;
use crate::builder::{ContainerBuilder, Options};
use crate::container::{Container, Runtime};

/// In the state of a container that a migration has handed to this host.
const RECEIVED: &str = "io.runxc.received";

pub struct RestoreSource<'a, 'l> {
    pub manifest: Manifest,
    pub contents: Contents<'a, 'l>,
}

pub enum Contents<'a, 'l> {
    Snapshot(Snapshot),
    Stream(&'a mut Incoming<'l>, Offer),
}

impl Runtime {
    /// Short for [`ContainerBuilder::restore`].
    pub fn restore(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        dir: &Path,
    ) -> Result<Container> {
        self.builder(id, bundle).options(options).restore(dir)
    }
}

impl ContainerBuilder<'_> {
    /// Starts a container from the snapshot in `dir`, on the files and network of the bundle. All
    /// that start from one snapshot share its memory until they change it.
    pub fn restore(self, dir: &Path) -> Result<Container> {
        trace::begin("restore", self.id);
        let path = dir.join(SNAPSHOT);
        let what = format!("cannot restore from {}", path.display());
        let file = match File::open(&path) {
            // Podman would take the usual words to mean that the container's command is missing.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::Failed(format!("{what}: it is missing")));
            }
            file => file.context(&what)?,
        };
        let snapshot =
            Snapshot::open(file).map_err(|error| Error::Failed(format!("{what}: {error}")))?;
        trace::step("snapshot checked");
        self.build(Some(RestoreSource {
            manifest: Manifest::parse(snapshot.label())?,
            contents: Contents::Snapshot(snapshot),
        }))
    }
}

impl RestoreSource<'_, '_> {
    pub fn origin(&self) -> Origin {
        match self.contents {
            Contents::Snapshot(_) => Origin::Snapshot,
            Contents::Stream(..) => Origin::Migration,
        }
    }

    pub fn for_monitor(&self) -> Result<Source> {
        let Contents::Snapshot(snapshot) = &self.contents else {
            return Ok(Source::Stream);
        };
        snapshot
            .file()
            .try_clone()
            .map(Source::Snapshot)
            .context("cannot copy a descriptor")
    }

    /// What the guest would otherwise find out only once it runs.
    pub fn check_plan(&self, plan: &Plan) -> Result<()> {
        const MAX_HOSTNAME: usize = 64;
        if (plan.guest.hostname.as_ref()).is_some_and(|name| name.len() > MAX_HOSTNAME) {
            let problem = format!("it is longer than {MAX_HOSTNAME} bytes");
            return Err(Error::invalid("hostname", problem));
        }
        match &self.contents {
            Contents::Snapshot(_) => Ok(()),
            Contents::Stream(_, offer) => Storage::of(plan)?.check_against(&offer.storage),
        }
    }
}

impl Creation<'_> {
    /// The proxy starts the guest, so that one which has run is not lost with this process.
    pub(super) fn fill_and_run(
        &mut self,
        sandbox: &Sandbox,
        setup: &SetupChannel,
        source: RestoreSource,
    ) -> Result<()> {
        let (container, lock) = (&mut self.container, &self.lock);
        container.repeat_updates(sandbox)?;
        if let Contents::Stream(_, offer) = &source.contents {
            container.adopt_network(offer, lock)?;
        }

        // Written now, so that a full disk shows while the source can still go on.
        let mut running = container.record.clone();
        (running.status, running.departing) = (Status::Running, Vec::new());
        let has_moved = source.origin() == Origin::Migration;
        if has_moved {
            running.annotations.insert(RECEIVED.into(), "true".into());
        }
        let staged = container.dir.stage(&running, lock)?;
        trace::step("ready to be filled");
        // A container that certainly never ran here is removed, and can run on at its source.
        match source.contents {
            Contents::Snapshot(_) => {
                sandbox.load()?;
                trace::step("snapshot loaded");
            }
            Contents::Stream(incoming, _) => sandbox.receive(incoming)?,
        }
        sandbox.check_alive()?;
        staged.publish()?;
        self.detach(setup)?;
        (self.container.record, self.must_stay) = (running, has_moved);
        setup.receive()?;
        trace::step("container running");
        Ok(())
    }
}
