//! What the shim itself needs of a bundle.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use runxc_lifecycle::{CgroupManager, Runtime};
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
