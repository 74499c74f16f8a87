//! X-LibOS behaves as Linux does.

mod debuggers;
mod hazards;
mod selftests;
mod stress;

use runxc_tests::*;

/// Keeps scratch files in the guest's memory.
fn with_tmpfs(container: Container) -> Container {
    let mount = json!({"type": "tmpfs", "source": "tmpfs", "destination": "/tmp"});
    container.push("/mounts", mount)
}
