//! What the shim itself needs of a bundle, and its root's mounts.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use containerd_shim::protos::api;
use runxc_lifecycle::{CgroupManager, Runtime};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use serde::Deserialize;

const STATE: &str = "/run/containerd/runxc";

/// The containers of one of containerd's namespaces.
pub fn runtime(namespace: &str) -> Runtime {
    let root = Path::new(STATE).join(namespace);
    Runtime { root }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Bundle {
    annotations: BTreeMap<String, String>,
    linux: Linux,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    cgroups_path: String,
}

impl Bundle {
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join("config.json");
        let what = || format!("cannot read {}", path.display());
        serde_json::from_slice(&std::fs::read(&path).with_context(what)?).with_context(what)
    }

    fn cri(&self, name: &str) -> Option<&str> {
        let value = self.annotations.get(&format!("io.kubernetes.cri.{name}"));
        value.map(String::as_str)
    }

    pub fn pod(&self) -> Option<&str> {
        self.cri("sandbox-id")
    }

    pub fn is_sandbox(&self) -> bool {
        self.cri("container-type") == Some("sandbox")
    }

    /// Only systemd's paths have the form SLICE:PREFIX:NAME.
    pub fn cgroup_manager(&self) -> CgroupManager {
        let path = &self.linux.cgroups_path;
        match path.split(':').count() == 3 && !path.starts_with('/') {
            true => CgroupManager::Systemd,
            false => CgroupManager::Cgroupfs,
        }
    }
}

pub struct Mount {
    kind: String,
    source: String,
    target: String,
    options: Vec<String>,
}

impl From<&api::Mount> for Mount {
    fn from(mount: &api::Mount) -> Self {
        Self {
            kind: mount.type_.clone(),
            source: mount.source.clone(),
            target: mount.target.clone(),
            options: mount.options.clone(),
        }
    }
}

pub fn mount_root(bundle: &Path, mounts: &[Mount]) -> Result<()> {
    for mount in mounts {
        // The path would lead through links that the image controls.
        anyhow::ensure!(
            mount.target.trim_matches('/').is_empty(),
            "a snapshotter's mount below the root is not supported"
        );
        let (kind, source) = (Some(&*mount.kind), Some(&*mount.source));
        containerd_shim::mount::mount_rootfs(kind, source, &mount.options, bundle.join("rootfs"))
            .context("cannot mount the container's root")?;
    }
    Ok(())
}

pub fn unmount_root(bundle: &Path) -> Result<()> {
    let flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
    loop {
        match unmount(bundle.join("rootfs"), flags) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).context("cannot unmount the container's root"),
        }
    }
}

#[test]
fn the_form_of_the_path_chooses_the_cgroup_manager() {
    for (path, manager) in [
        ("kubepods.slice:cri-containerd:ab", CgroupManager::Systemd),
        ("/kubepods/a:b:c", CgroupManager::Cgroupfs),
        ("", CgroupManager::Cgroupfs),
    ] {
        let config = serde_json::json!({"linux": {"cgroupsPath": path}});
        let bundle: Bundle = serde_json::from_value(config).unwrap();
        assert_eq!(bundle.cgroup_manager(), manager);
    }
}
