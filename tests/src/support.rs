//! Paths, names and waiting.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// How long anything may take by default. It tells a hang from a loaded, emulated machine.
pub const TIME_LIMIT: Duration = Duration::from_secs(240);

/// The top of the source tree.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("tests/ lies inside the checkout")
}

/// The executable that xtask built from a `programs/NAME.c`.
#[track_caller]
pub fn program(name: &str) -> PathBuf {
    let path = checkout().join("target/programs").join(name);
    assert!(
        path.exists(),
        "{} is missing: `cargo xtask test` builds it from programs/{name}.c",
        path.display()
    );
    path
}

/// The directory that the `prepare.sh` of a test module filled.
pub fn prepared(module: &str) -> PathBuf {
    checkout().join("target/prepared").join(module)
}

/// The Linux source tree, without the patch series.
pub fn kernel_source() -> Option<PathBuf> {
    env::var_os("RUNXC_KERNEL_SOURCE").map(PathBuf::from)
}

/// Whether this is `cargo xtask test --full`, for tests that have a short and a long form.
pub fn is_full() -> bool {
    env::var_os("RUNXC_FULL").is_some_and(|value| value == "1")
}

/// Whether the machine is one that a test may change for good.
pub fn is_in_testbed() -> bool {
    env::var_os("RUNXC_CLOCK").is_some()
}

/// Does nothing if the process has ended.
pub fn signal(pid: u32, signal: Signal) {
    let sent = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
    assert!(matches!(sent, Ok(()) | Err(rustix::io::Errno::SRCH)));
}

/// Whether a program is on the PATH.
pub fn is_installed(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|dir| dir.join(name).is_file())
}

/// An empty directory that every user may enter, removed when dropped.
pub fn scratch() -> TempDir {
    tempfile::Builder::new()
        .prefix("runxc-")
        .permissions(fs::Permissions::from_mode(0o755))
        .tempdir()
        .expect("cannot make a scratch directory")
}

/// A name that no other running test has, and that is part of no other. It fits an interface.
pub fn unique_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let serial = NEXT.fetch_add(1, Ordering::Relaxed);
    format!("xc{:06x}{serial:04x}", process::id())
}

/// Polls until `condition` holds, and panics after [`TIME_LIMIT`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIME_LIMIT, "timed out waiting for {what}");
        back_off(start);
    }
}

/// Sleeps between two polls: the longer the wait has been, the longer the sleep.
pub(crate) fn back_off(start: Instant) {
    thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(20), Duration::from_secs(1)));
}

/// The body of [`skip!`](crate::skip).
#[doc(hidden)]
pub fn record_skip(reason: &str) {
    let thread = thread::current();
    let name = thread.name().unwrap_or("?");
    let line = format!("\nskipped {name}: {}\n", reason.replace('\n', " "));
    // Unlike `println!`, this is not captured by the test runner.
    std::io::stdout()
        .write_all(line.as_bytes())
        .expect("cannot report a skipped test");
}
