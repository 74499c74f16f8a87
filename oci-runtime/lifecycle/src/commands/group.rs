//! The containers of one VM, which are saved or moved together.

use runxc_error::{Error, Result, Status, warn_of};
use runxc_network::identity::Addresses;
use runxc_sandbox::{Manifest, Sandbox};
use runxc_spec::{Plan, Settings};
use runxc_sys::trace;

use super::kill::GRACE;
use crate::container::Container;
use crate::store::Lock;

/// The one that started the VM comes first.
pub(super) struct Group {
    containers: Vec<Container>,
    locks: Vec<Lock>,
}

impl Container {
    /// In a group's order.
    pub(super) fn with_neighbours(&self) -> Result<Vec<Self>> {
        let mut all = self
            .record
            .sandbox
            .as_ref()
            .map_or(Ok(Vec::new()), |_| self.neighbours())?;
        all.push(self.runtime.open(&self.record.id)?);
        all.sort_by_cached_key(|it| (!it.dir.network_socket().exists(), it.record.id.clone()));
        Ok(all)
    }

    pub(super) fn lock_group(
        &self,
        verb: &'static str,
        allowed: &[Status],
        takes_pod: bool,
    ) -> Result<Group> {
        let mut containers = self.with_neighbours()?;
        let refusal = |reason| Err(Error::refused("saving or moving a pod", reason));
        if containers.len() > 1 && !takes_pod {
            return refusal("a VM is saved whole; give --pod to take all of its containers");
        }
        let locks = containers
            .iter_mut()
            .map(|it| it.lock_for(verb, allowed))
            .collect::<Result<_>>()?;
        if !containers[0].dir.network_socket().exists() {
            return refusal("the container that started its VM has ended");
        }
        Ok(Group { containers, locks })
    }

    /// The plan that it was created from. This looks at each volume, and so may wait for one.
    pub(super) fn plan(&self) -> Result<Plan> {
        Plan::new(
            self.dir.config()?,
            &self.record.bundle,
            &Settings::default(),
        )
    }

    fn manifest(&self, sandbox: &Sandbox) -> Result<Manifest> {
        let record = self.record.clone();
        let volumes = record
            .volumes
            .map_or_else(|| self.plan().map(|plan| plan.volume_places()), Ok)?;
        Ok(sandbox.manifest(record.guest_name, record.stdio, volumes, record.updates))
    }
}

impl Group {
    pub fn first(&self) -> (&Container, &Lock) {
        (&self.containers[0], &self.locks[0])
    }

    pub fn sandbox(&self) -> Result<Sandbox> {
        self.containers[0].sandbox_with(&self.containers[1..])
    }

    pub fn manifest(&self, sandbox: &Sandbox) -> Result<Manifest> {
        let mut manifest = self.containers[0].manifest(sandbox)?;
        for member in &self.containers[1..] {
            manifest.add_member(member.record.id.clone(), member.manifest(sandbox)?);
        }
        Ok(manifest)
    }

    /// A container can join the VM without any of the locks.
    pub fn check_whole(&self) -> Result<()> {
        self.require_same(&self.containers[0].with_neighbours()?)
    }

    pub fn require_same(&self, others: &[Container]) -> Result<()> {
        let id = |container: &Container| container.record.id.clone();
        match self.containers.iter().map(id).eq(others.iter().map(id)) {
            true => Ok(()),
            false => Err(Error::Failed(
                "a container has joined or left the pod meanwhile".into(),
            )),
        }
    }

    /// Records that another host may be running them. After a failure none has that record.
    pub fn hand_over(&mut self, addresses: &Addresses) -> Result<()> {
        self.check_whole()?;
        let mut mark = |addresses| {
            let mut all = self.containers.iter_mut().zip(&self.locks);
            all.try_for_each(|(container, lock)| container.mark_handed_over(addresses, lock))
        };
        mark(Some(addresses)).inspect_err(|_| warn_of(mark(None)))
    }

    /// Ends a paused VM that lives on elsewhere. The proxies get to write the output that they have.
    pub fn retire(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.retire(GRACE)?;
        self.containers
            .iter()
            .for_each(|it| _ = it.stops_within(GRACE));
        trace::step("VM ended");
        Ok(())
    }

    pub fn destroy(&self) -> Result<()> {
        self.containers
            .iter()
            .zip(&self.locks)
            .try_for_each(|(container, lock)| container.destroy(lock))
    }
}
