//! X-LibOS behaves as Linux does.

mod debuggers;
mod hazards;
mod selftests;
mod stress;

use std::sync::{Mutex, MutexGuard, PoisonError};

use runxc_tests::*;

/// For the tests whose two vCPUs race each other. Two such guests on two CPUs mostly wait.
fn both_cpus() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps scratch files in the guest's memory.
fn with_tmpfs(container: Container) -> Container {
    let mount = json!({"type": "tmpfs", "source": "tmpfs", "destination": "/tmp"});
    container.push("/mounts", mount)
}
