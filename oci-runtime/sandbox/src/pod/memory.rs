//! Keeps a VM within its pod's memory limit. Under runc the host would reclaim the pod's cache. It
//! cannot reclaim the guest's, so the guest must know how much room there is.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use runxc_error::Result;
use runxc_monitor::{Patience, TIME_LIMIT};
use runxc_protocol::{BALLOON, Container, Task};
use runxc_spec::{HostMount, Plan};
use runxc_sys::tmpfs::is_tmpfs;

use super::volumes::KUBELETS_DIR;
use crate::sandbox::Sandbox;

const MIB: u64 = 1 << 20;
/// The monitor, the proxies, and the host kernel's part in them.
const HELPERS: u64 = 8 * MIB;
/// The host's and KVM's page tables take at most this part of the RAM.
const PAGE_TABLES: u64 = 256;

impl Sandbox {
    /// Tells the guest of the limits of the VM's cgroup, and of the pod's above it.
    pub fn follow_memory_limit(&self) -> Result<()> {
        let vm = &self.resources;
        let limits = self.cgroup().into_iter().flat_map(|it| it.memory_limits());
        // The guest would pay for a map of all the RAM that a ceiling leaves unused.
        let is_near = |limit: &u64| limit.next_multiple_of(2 * MIB) >= vm.largest().capacity;
        let Some(limit) = limits.filter(is_near).min() else {
            return Ok(());
        };
        let excess = (vm.ram + vm.ram / PAGE_TABLES + HELPERS) as i64 - limit as i64;
        let monitor = self.connect(TIME_LIMIT)?;
        (monitor.perform(&Task::FitLimit { excess }, Patience::AMPLE)).map(drop)
    }
}

/// The files of an emptyDir with `medium: Memory` count towards the limit too.
pub(super) fn mark_volumes(plan: &Plan, guest: &mut Container) {
    for (step, mount) in plan.rootfs.mounts.iter().zip(&mut guest.mounts) {
        if let HostMount::Volume { source, .. } = step
            && let Some(device) = own_tmpfs(source)
        {
            mount.options.push(format!("{BALLOON}{device}"));
        }
    }
}

/// The device of a directory that is an emptyDir with a tmpfs to itself, or a `subPath` of one.
fn own_tmpfs(source: &Path) -> Option<u64> {
    let volume = match source.ancestors().take(4).collect::<Vec<_>>()[..] {
        [_, dir, ..] if dir.ends_with(KUBELETS_DIR) => source.to_owned(),
        [_, _container, volume, dir] if dir.ends_with("volume-subpaths") => {
            (dir.with_file_name("volumes").join(KUBELETS_DIR)).join(volume.file_name()?)
        }
        _ => return None,
    };
    let device = |dir: &Path| dir.metadata().ok().map(|found| found.dev());
    let is_own = device(&volume) != device(volume.parent()?) && is_tmpfs(&volume);
    device(&volume).filter(|_| is_own && source.is_dir())
}
