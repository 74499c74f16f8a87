//! Builds the products and lays them out in target/stage.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::{Run, cargo};
use crate::packages::{self, Need};
use crate::{files, kernel, paths};

pub const NEEDS: &[Need] = &[
    ("gcc", "gcc"),
    ("libc6-dev", "stdio.h"),
    ("libcap-ng-dev", "cap-ng.h"),
    ("libseccomp-dev", "seccomp.h"),
    ("pkg-config", "pkg-config"),
];

/// The packages that are compiled together. Cargo unifies features over the selection, so
/// builds and unit tests must make the same one to share compiled dependencies.
pub const HOST_PACKAGES: [&str; 5] = [
    "--workspace",
    "--exclude",
    "guest-init",
    "--exclude",
    "xtask",
];

/// Builds and stages everything that runs a container.
pub fn stage() -> Result<()> {
    packages::require(NEEDS)?;
    let vmlinux = thread::scope(|scope| {
        let vmlinux = scope.spawn(kernel::vmlinux);
        stage_programs()?;
        vmlinux.join().expect("the kernel's build does not panic")
    })?;
    let place = paths::stage().join("lib/runxc/kernels/default/vmlinux");
    copy(&vmlinux, &place, 0o644)
}

fn stage_programs() -> Result<()> {
    let _lock = files::lock(&paths::target("stage.lock"))?;
    let stage = paths::stage();

    // Asking for examples turns on the features of dev-dependencies, as `cargo test` does.
    let build = [&["build", "--bins", "--examples"], &HOST_PACKAGES[..]].concat();
    for program in executables(&build, "bin", &[])? {
        let name = program.file_name().context("cargo named no file")?;
        copy(&program, &stage.join("bin").join(name), 0o755)?;
    }
    let build = ["rustc", "--package", "guest-init", "--bin", "guest-init"];
    for init in executables(&build, "bin", &["--", "-C", "target-feature=+crt-static"])? {
        copy(&init, &stage.join("lib/runxc/guest-init"), 0o755)?;
    }
    Ok(())
}

/// Runs cargo and returns the executables of one kind that it built.
pub fn executables(args: &[&str], kind: &str, last_args: &[&str]) -> Result<Vec<PathBuf>> {
    let messages = cargo()
        .args(args)
        .arg("--message-format=json-render-diagnostics")
        .args(last_args)
        .read()?;
    Ok(messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["kind"][0] == kind)
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect())
}

fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
    files::update(to, &files::read(from)?, mode)
}
