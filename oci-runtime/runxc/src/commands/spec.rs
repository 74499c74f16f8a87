use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use runxc_lifecycle::OCI_VERSION;
use rustix::process::{getegid, geteuid};
use serde_json::{Value, json};

#[derive(Args)]
pub struct Spec {
    /// Directory to write config.json in
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    /// Add a user namespace, so that the calling user can run it
    #[arg(long)]
    rootless: bool,
}

impl Spec {
    pub fn run(self) -> Result<()> {
        let mut config: Value = serde_json::from_str(include_str!("spec.json"))?;
        config["ociVersion"] = json!(OCI_VERSION);
        if self.rootless {
            let linux = &mut config["linux"];
            let as_root = |id: u32| json!([{"containerID": 0, "hostID": id, "size": 1}]);
            linux["uidMappings"] = as_root(geteuid().as_raw());
            linux["gidMappings"] = as_root(getegid().as_raw());
            let namespaces = linux["namespaces"]
                .as_array_mut()
                .context("the template has no namespaces")?;
            namespaces.push(json!({"type": "user"}));
        }
        let path = self.bundle.join("config.json");
        let text = format!("{config:#}\n");
        let written = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
