//! X-LibOS behaves as Linux does.

mod debuggers;
mod hazards;
mod selftests;
mod stress;

use runxc_tests::*;

/// Gives the container what tests of the kernel need: capabilities, and all of /proc.
fn privileged(container: Container) -> Container {
    let names = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER IPC_LOCK KILL MKNOD SETGID SETPCAP \
        SETUID SYSLOG SYS_ADMIN SYS_NICE SYS_PTRACE SYS_RAWIO SYS_RESOURCE CHECKPOINT_RESTORE";
    let add = |container: Container, name| container.capability(&format!("CAP_{name}"));
    names
        .split_whitespace()
        .fold(container, add)
        .set("/linux/maskedPaths", json!([]))
        .set("/linux/readonlyPaths", json!([]))
}

/// Keeps scratch files in the guest's memory.
fn with_tmpfs(container: Container) -> Container {
    let mount = json!({"type": "tmpfs", "source": "tmpfs", "destination": "/tmp"});
    container.push("/mounts", mount)
}
