//! The OCI features document.

use serde_json::{Value, json};

use crate::OCI_VERSION;
use crate::capabilities::CAPABILITIES;
use crate::hooks::Stage;
use crate::mounts::MOUNT_OPTIONS;
use crate::values::ANNOTATIONS;

/// What this build of runxc implements.
pub fn features() -> Value {
    let off = json!({"enabled": false});
    let actions = [
        "ALLOW",
        "ERRNO",
        "KILL",
        "KILL_PROCESS",
        "KILL_THREAD",
        "LOG",
        "TRACE",
        "TRAP",
    ];
    let operators = ["EQ", "GE", "GT", "LE", "LT", "MASKED_EQ", "NE"];
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": Stage::ALL.map(Stage::name),
        "mountOptions": MOUNT_OPTIONS.as_slice(),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "user", "uts"],
            "capabilities": CAPABILITIES.as_slice(),
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": true, "rdma": false},
            "seccomp": {
                "enabled": true,
                "actions": actions.map(|name| format!("SCMP_ACT_{name}")),
                "operators": operators.map(|name| format!("SCMP_CMP_{name}")),
                "archs": ["SCMP_ARCH_X86", "SCMP_ARCH_X86_64", "SCMP_ARCH_X32"],
            },
            "apparmor": off,
            "selinux": off,
            "intelRdt": off,
            "mountExtensions": {"idmap": {"enabled": true}},
        },
        "annotations": {
            "io.runxc.version": env!("CARGO_PKG_VERSION"),
            "io.runxc.annotations": ANNOTATIONS.join(","),
        },
    })
}
