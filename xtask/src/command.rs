//! The programs that xtask runs.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

pub use runxc_kernel::command::Run;
use rustix::process::geteuid;

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if geteuid().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// A shell script that stops at its first error. Arguments added later are `$1` and up.
pub fn script(text: &str) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", text, "xtask"]);
    shell
}

/// The same with `$DEBIAN`, which downloads from other releases of Debian into `cache`.
pub fn script_with_debian(text: &str, cache: &Path) -> Command {
    let mut shell = script(text);
    shell
        .env("DEBIAN", debian_script())
        .env("RUNXC_CACHE", cache);
    shell
}

pub fn debian_script() -> PathBuf {
    crate::paths::checkout().join("xtask/src/debian.sh")
}

/// Cargo in the checkout, as if typed there.
pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(crate::paths::checkout());
    // Build scripts that watch these would rerun whenever xtask and the user take turns.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The number that a shell would report.
pub fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1) as u8
}
