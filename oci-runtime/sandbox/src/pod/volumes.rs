//! A Kubernetes pod's emptyDir volumes. Its containers meet there through sockets, locks and
//! shared mappings, which work only within one mount of the guest. So each such volume is given to
//! the VM once, beside the containers' trees, and stays until the VM ends.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runxc_error::Result;
use runxc_protocol::{Container, MountSource};
use runxc_spec::{HostMount, Plan};

use crate::sandbox::Sandbox;
use crate::volumes::CommonVolume;

pub(super) const KUBELETS_DIR: &str = "kubernetes.io~empty-dir";
const PREFIX: &str = "volume-";

impl Sandbox {
    /// Their names hold only on this host.
    pub fn has_common_volumes(&self) -> bool {
        let jail = std::fs::read_dir(format!("/proc/{}/root", self.monitor.pid));
        (jail.into_iter().flatten().flatten())
            .any(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
    }

    /// Points `guest` at the common volumes. Returns those that the jail lacks.
    pub fn share_volumes(&self, plan: &Plan, guest: &mut Container) -> Result<Vec<CommonVolume>> {
        super::memory::mark_volumes(plan, guest);
        let mut new: Vec<(PathBuf, String)> = Vec::new();
        let restricted = [&plan.guest.masked_paths[..], &plan.guest.read_only_paths].concat();
        for (step, mount) in plan.rootfs.mounts.iter().zip(&mut guest.mounts) {
            let HostMount::Volume {
                source, read_only, ..
            } = step
            else {
                continue;
            };
            let is_plain = source.parent().is_some_and(|p| p.ends_with(KUBELETS_DIR))
                && !restricted
                    .iter()
                    .any(|path| Path::new(path).starts_with(&mount.destination));
            let Some(dir) = source
                .metadata()
                .ok()
                .filter(|found| is_plain && found.is_dir())
            else {
                continue;
            };
            let name = format!("{PREFIX}{}-{}", dir.dev(), dir.ino());
            let is_there = new.iter().any(|(_, other)| *other == name)
                || Path::new(&format!("/proc/{}/root/{name}", self.monitor.pid)).exists();
            match (is_there, read_only) {
                // The VM gets no right to write that none of its containers has.
                (false, Some(_)) => continue,
                (false, None) => new.push((source.clone(), name.clone())),
                (true, _) => {}
            }
            mount.source = MountSource::Share(name);
        }
        let open = |(source, name): (PathBuf, _)| CommonVolume::open(&plan.rootfs, &source, name);
        new.into_iter().map(open).collect()
    }
}
