//! The end of any creation whose containers have run before: each is set up on an empty VM, and
//! that is then filled.

use runxc_error::{Context, Error, Result, Status, printable, warn_of};
use runxc_monitor::Source;
use runxc_sandbox::{Manifest, Origin, Sandbox, SetupChannel};
use runxc_spec::Plan;
use runxc_sys::process::Process;
use runxc_sys::trace;
use runxc_vmm::Snapshot;

use crate::builder::ContainerBuilder;
use crate::container::Container;
use crate::store::Lock;

/// In the state of a container that a migration has handed to this host.
const RECEIVED: &str = "io.runxc.received";

pub struct RestoreSource<'a> {
    pub manifest: &'a Manifest,
    pub origin: Origin,
    pub snapshot: Option<&'a Snapshot>,
    /// The monitor of the VM that it must join, unless it is the first.
    pub pod: Option<Process>,
}

/// Its proxy ends if the channel closes before it is detached.
pub struct Prepared {
    pub container: Container,
    pub lock: Lock,
    pub setup: SetupChannel,
}

/// The containers of one VM. Unless they may have run, they are removed when this is dropped.
pub struct Arrival {
    pub all: Vec<Prepared>,
    pub origin: Origin,
    /// Then their records are how anyone can tell that they have run, or their engine removes them.
    pub must_stay: bool,
}

impl RestoreSource<'_> {
    pub fn for_monitor(&self) -> Result<Source> {
        let file = self
            .snapshot
            .map(|snapshot| snapshot.file().try_clone())
            .transpose();
        Ok(file
            .context("cannot copy a descriptor")?
            .map_or(Source::Stream, Source::Snapshot))
    }

    /// What the guest would otherwise find out only once it runs.
    pub fn check_plan(&self, plan: &Plan) -> Result<()> {
        const MAX_HOSTNAME: usize = 64;
        if (plan.guest.hostname.as_ref()).is_some_and(|name| name.len() > MAX_HOSTNAME) {
            let problem = format!("it is longer than {MAX_HOSTNAME} bytes");
            return Err(Error::invalid("hostname", problem));
        }
        Ok(())
    }
}

impl ContainerBuilder<'_> {
    /// Without a snapshot, it is for a migration.
    pub(super) fn prepare(
        mut self,
        manifest: &Manifest,
        snapshot: Option<&Snapshot>,
    ) -> Result<Arrival> {
        let (mut members, mut wanted) = (
            std::mem::take(&mut self.members),
            Vec::from_iter(&manifest.members),
        );
        members.sort_by_key(|member| member.id);
        wanted.sort_by_key(|(id, _)| id);
        if !members
            .iter()
            .map(|member| member.id)
            .eq(wanted.iter().map(|(id, _)| id))
        {
            let ids =
                printable(&Vec::from_iter(wanted.iter().map(|(id, _)| id.as_str())).join(", "));
            return Err(Error::Failed(format!(
                "give a --member for each other container of its pod, and for no more: [{ids}]"
            )));
        }
        let origin = snapshot.map_or(Origin::Migration, |_| Origin::Snapshot);
        let mut arrival = Arrival {
            all: Vec::new(),
            must_stay: false,
            origin,
        };
        for (builder, manifest) in [(self, manifest)]
            .into_iter()
            .chain(members.into_iter().zip(wanted.iter().map(|it| &it.1)))
        {
            let pod = arrival.monitor()?;
            arrival.all.push(builder.build(Some(RestoreSource {
                manifest,
                origin,
                snapshot,
                pod,
            }))?);
        }
        Ok(arrival)
    }
}

impl Arrival {
    pub fn first(&self) -> &Container {
        &self.all[0].container
    }

    pub fn monitor(&self) -> Result<Option<Process>> {
        self.all
            .first()
            .map(|first| Ok(first.container.sandbox_record()?.monitor))
            .transpose()
    }

    /// The proxies start the guest, so that one which has run is not lost with this process.
    pub fn fill_and_run(mut self, fill: impl FnOnce(&Sandbox) -> Result<()>) -> Result<Container> {
        let (sandbox, has_moved) = (
            self.first().sandbox_with(&[])?,
            self.origin == Origin::Migration,
        );
        // Written now, so that a full disk shows while the source can still go on.
        let mut staged = Vec::new();
        for Prepared {
            container, lock, ..
        } in &self.all
        {
            let mut running = container.record.clone();
            (running.status, running.departing, running.is_arriving) =
                (Status::Running, Vec::new(), false);
            running
                .annotations
                .extend(has_moved.then(|| (RECEIVED.into(), "true".into())));
            staged.push((container.dir.stage(&running, lock)?, running));
        }
        trace::step("ready to be filled");
        // A container that certainly never ran here is removed, and can run on at its source.
        fill(&sandbox)?;
        sandbox.check_alive()?;
        let running = staged
            .into_iter()
            .map(|(staged, running)| staged.publish().map(|()| running));
        let running = running.collect::<Result<Vec<_>>>()?;
        for (it, running) in self.all.iter_mut().zip(running) {
            it.container.detach(&it.setup)?;
            it.container.record = running;
            self.must_stay |= has_moved;
        }
        self.all.iter().try_for_each(|it| it.setup.receive())?;
        trace::step("container running");
        self.must_stay = true;
        Ok(self.all.swap_remove(0).container)
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        for it in self.all.iter().rev().filter(|_| !self.must_stay) {
            warn_of(it.container.destroy(&it.lock));
        }
    }
}
