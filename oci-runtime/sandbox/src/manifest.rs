//! What goes with a VM's state, into a snapshot or to another host. The monitor has no say in it.

use runxc_error::{Context, Error, Result};
use runxc_protocol::Stdio;
use runxc_spec::{Plan, Rights, Settings, VmResources, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::sandbox::Sandbox;

/// Raise this when an older runxc would misread a manifest.
const VERSION: u32 = 1;
/// That of a pod, which has `members`.
const POD_VERSION: u32 = 2;
const MAX_RAM: u64 = 1 << 46;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub guest_name: String,
    #[serde(rename = "shape")]
    resources: VmResources,
    pub stdio: Stdio,
    /// Where the guest has volumes mounted.
    volumes: Vec<String>,
    /// What `update` has changed.
    pub updates: Value,
    /// The other containers of its VM, by their IDs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<(String, Manifest)>,
}

impl Manifest {
    pub fn parse(text: &[u8]) -> Result<Self> {
        const NAME: &str = "the container's manifest";
        let version = json::parse::<Value>(text, NAME)?["version"].take();
        if version != VERSION && version != POD_VERSION {
            return Err(Error::refused(
                format!("version {version} of {NAME}"),
                format!("this runxc reads version {VERSION} and {POD_VERSION}"),
            ));
        }
        let manifest: Self = json::parse(text, NAME)?;
        let is_plain = |member: &(String, Self)| member.1.is_sound() && member.1.members.is_empty();
        if !manifest.is_sound() || !manifest.members.iter().all(is_plain) {
            return Err(Error::invalid(NAME, "no runxc wrote it"));
        }
        Ok(manifest)
    }

    fn is_sound(&self) -> bool {
        let (name, vm) = (&self.guest_name, &self.resources);
        let is_name = name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_name && vm.ram <= MAX_RAM && vm.largest().capacity <= vm.ram
    }

    pub fn add_member(&mut self, id: String, member: Self) {
        self.version = POD_VERSION;
        self.members.push((id, member));
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).context("cannot encode the container's manifest")
    }

    /// The VM's resources under a new bundle, which decides what it may do on this host.
    pub fn resources_under(&self, plan: &Plan, settings: &Settings) -> Result<VmResources> {
        let present: Vec<_> = plan.volumes().map(|(place, _)| place).collect();
        if let Some(place) = self.volumes.iter().find(|v| !present.contains(&v.as_str())) {
            let problem =
                format!("the container has a volume at {place}, and this bundle has none");
            return Err(Error::invalid("mounts", problem));
        }
        plan.options.check_against(&self.resources.boot)?;
        Ok(VmResources {
            rights: Rights::of(&plan.guest.process),
            mergeable: plan.options.wants_merging(settings)?,
            ..self.resources.clone()
        })
    }
}

impl Sandbox {
    /// That of one of its containers.
    pub fn manifest(
        &self,
        guest_name: String,
        stdio: Stdio,
        volumes: Vec<String>,
        updates: Value,
    ) -> Manifest {
        Manifest {
            version: VERSION,
            members: Vec::new(),
            guest_name,
            resources: self.resources.clone(),
            stdio,
            volumes,
            updates,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version": 1, "guest_name": "0123456789abcdef",
        "shape": {"size": {"vcpus": 1, "capacity": 67108864}, "ceiling": null, "ram": 113246208,
                  "mergeable": false,
                  "boot": {"kernel": "default", "mode": "ring0", "abom": "on", "cpu": "host"},
                  "rights": {"uid": 0, "gid": 0, "groups": [], "capabilities": 219}},
        "stdio": {"terminal": null, "descriptors": ["Null", "Output", {"SameAs": 1}]},
        "volumes": ["/data"], "updates": null}"#;

    #[test]
    fn version_1_is_read_and_a_later_or_forged_one_is_not() {
        let parse = |old, new| Manifest::parse(VERSION_1.replace(old, new).as_bytes());
        let written = parse("", "").unwrap().to_vec().unwrap();
        let as_value = |text| serde_json::from_slice::<Value>(text).unwrap();
        assert_eq!(as_value(&written), as_value(VERSION_1.as_bytes()));
        let refusal = |old, new| parse(old, new).unwrap_err().to_string();
        assert!(refusal("\"version\": 1", "\"version\": 3").contains("reads version 1"));
        assert!(refusal("0123456789abcdef", "../../../../etc/").contains("no runxc wrote it"));
        assert!(refusal("113246208", "4096").contains("no runxc wrote it"));
    }

    #[test]
    fn fuzz_manifest() {
        runxc_fuzz::run(3000, |rng| {
            if let Ok(manifest) = Manifest::parse(&runxc_fuzz::mutate_text(rng, VERSION_1)) {
                assert!(!manifest.guest_name.contains(['/', '.']));
                assert!(manifest.resources.host_memory() < 2 * MAX_RAM);
            }
        });
    }
}
