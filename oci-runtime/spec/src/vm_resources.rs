//! What is fixed when a VM starts, and the size that it has now.

use runxc_error::{Error, Result};
use runxc_protocol::{self as protocol, Resources};
use serde::{Deserialize, Serialize};

use crate::{Annotations, Boot, Limits, Plan, Rights, Settings, VmSize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmResources {
    pub size: VmSize,
    /// What `update` may make of the size. The VM is built this large, and limits hold it back.
    pub ceiling: Option<VmSize>,
    /// The guest's, in bytes.
    pub ram: u64,
    pub mergeable: bool,
    pub boot: Boot,
    pub rights: Rights,
}

impl VmResources {
    /// The VM that a container would start.
    pub fn of(plan: &Plan, settings: &Settings) -> Result<Self> {
        let limits = plan.pod.as_ref().unwrap_or(&plan.limits);
        let mut vm = Self::for_any_user(limits, &plan.options, settings)?;
        // A pod's containers come later, as any user.
        if plan.pod.is_none() {
            vm.rights = Rights::of(&plan.guest.process);
        } else if let Some(ceiling) = vm.ceiling.take() {
            // Its containers have their limits in the guest, and the kubelet limits the whole.
            vm.size = ceiling;
        }
        Ok(vm)
    }

    /// The same for a container that is known only by its limits and annotations.
    pub fn for_any_user(
        limits: &Limits,
        options: &Annotations,
        settings: &Settings,
    ) -> Result<Self> {
        let size = VmSize::for_limits(limits, settings);
        let ceiling = options.ceiling(size)?;
        Ok(Self {
            size,
            ceiling,
            ram: ceiling.unwrap_or(size).ram(),
            mergeable: options.wants_merging(settings)?,
            boot: options.boot(settings),
            rights: Rights::of_any_user(),
        })
    }

    pub fn largest(&self) -> VmSize {
        self.ceiling.unwrap_or(self.size)
    }

    /// The limit of the host's cgroup. The guest keeps a map of all the memory that it has used.
    pub fn host_memory(&self) -> u64 {
        let held_back = self.ram.saturating_sub(self.size.ram());
        (self.size.host_memory() + held_back / 32).next_multiple_of(1 << 20)
    }

    pub fn guest_limits(&self, limits: &Limits) -> Resources {
        Resources {
            cpus: self
                .ceiling
                .map(|_| format!("0-{}", self.size.vcpus.max(1) - 1)),
            ..limits.for_guest()
        }
    }
}

impl Plan {
    /// The container under its name in a VM, with namespaces of its own and no descriptors.
    pub fn for_guest(&self, name: &str, vm: &VmResources) -> Result<protocol::Container> {
        let profile = self
            .seccomp
            .as_ref()
            .filter(|_| self.options.wants_seccomp(&vm.boot));
        let seccomp = profile.map(crate::seccomp::compile).transpose();
        Ok(protocol::Container {
            id: name.to_owned(),
            root: name.to_owned(),
            seccomp: seccomp.map_err(Error::flatten)?,
            resources: vm.guest_limits(&self.limits),
            ..self.guest.clone()
        })
    }
}
