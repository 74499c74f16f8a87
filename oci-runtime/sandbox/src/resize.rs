//! Changing a container's limits, and with them the size of a VM that has a ceiling.

use std::time::{Duration, Instant};

use oci_spec::runtime::LinuxResources;
use runxc_error::{Error, Result};
use runxc_monitor::{TIME_LIMIT, call};
use runxc_protocol::Request;
use runxc_spec::{Limits, VmResources};

use crate::cgroup::{Cgroup, HostLimits};
use crate::sandbox::Sandbox;

/// How long a guest gets to hand memory back, before the host's limit falls regardless.
const SHRINK_LIMIT: Duration = Duration::from_secs(90);

impl Sandbox {
    /// Changes the limits that `resources` names. The VM must not be frozen.
    pub fn resize(&mut self, resources: &LinuxResources) -> Result<()> {
        let (limits, old, container) =
            (Limits::parse(resources)?, &self.resources, self.subject()?);
        let is_elastic = old.ceiling.is_some() && !self.is_shared();
        let most = if is_elastic { old.largest() } else { old.size };
        if let Some((what, reason)) = most.shortfall(&limits) {
            let advice = "io.runxc.max-memory and io.runxc.max-cpus let it grow";
            return Err(Error::refused(what, format!("{reason}; {advice}")));
        }
        let mut new = old.clone();
        if is_elastic {
            new.size = old.size.changed_by(&limits, most);
        }
        // The guest must never believe that it has more than the host will give.
        let shrinks = new.size.capacity < old.size.capacity;
        limit_host(
            &container.cgroup,
            resources,
            &limits,
            if shrinks { old } else { &new },
        )?;
        self.ask(&Request::Update {
            id: container.name.clone(),
            resources: new.guest_limits(&limits),
        })?;
        if shrinks {
            self.wait_for_memory(&container.cgroup, new.host_memory())?;
            limit_host(&container.cgroup, resources, &limits, &new)?;
        }
        self.resources = new;
        if self.is_shared() {
            self.follow_memory_limit()?;
        }
        Ok(())
    }

    /// The host's part of a [`resize`](Self::resize) that the guest has had already.
    pub fn repeat_resize(&self, cgroup: &Cgroup, resources: &LinuxResources) -> Result<()> {
        limit_host(
            cgroup,
            resources,
            &Limits::parse(resources)?,
            &self.resources,
        )
    }

    fn ask(&self, request: &Request) -> Result<()> {
        call(&mut self.connect(TIME_LIMIT)?.guest(TIME_LIMIT)?, request).map(drop)
    }

    /// The guest reports free memory some seconds after it has freed it.
    fn wait_for_memory(&self, cgroup: &Cgroup, limit: u64) -> Result<()> {
        let start = Instant::now();
        while cgroup.anonymous_memory() > limit / 8 * 7 && start.elapsed() < SHRINK_LIMIT {
            self.ask(&Request::Compact)?;
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }
}

fn limit_host(
    cgroup: &Cgroup,
    resources: &LinuxResources,
    limits: &Limits,
    vm: &VmResources,
) -> Result<()> {
    cgroup.update(&HostLimits {
        resources,
        limits,
        memory: limits.memory.map(|_| cgroup.memory_limit(vm)),
    })
}
