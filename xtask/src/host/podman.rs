//! Podman's settings and the busybox image, written to target/podman.

use anyhow::Result;

use crate::command::{Run, script};
use crate::{files, paths};

pub fn prepare() -> Result<()> {
    let dir = paths::target("podman");
    let _lock = files::lock(&dir.join("lock"))?;
    files::update(&dir.join("containers.conf"), settings().as_bytes(), 0o644)?;
    script(include_str!("busybox-image.sh")).arg(&dir).run()
}

/// The text of containers.conf. It ends inside the `[engine]` table.
pub fn settings() -> String {
    let runxc = serde_json::json!(paths::stage().join("bin/runxc"));
    format!(
        r#"[engine.runtimes]
runxc = [{runxc}]

[containers]
default_capabilities = [
  "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE",
  "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
]
default_sysctls = ["net.ipv4.ping_group_range=0 0"]
log_driver = "k8s-file"

[engine]
runtime = "runc"
runtime_supports_json = ["crun", "runc", "runsc", "runxc"]
cgroup_manager = "cgroupfs"
events_logger = "file"
"#
    )
}
