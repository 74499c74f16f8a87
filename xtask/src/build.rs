//! Builds the products and lays them out in target/stage.

use std::path::{Path, PathBuf};
use std::process::Command;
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
pub const HOST_PACKAGES: [&str; 6] = [
    "--workspace",
    "--exclude",
    "guest-init",
    "--exclude",
    "xtask",
    // guest-init is staged as a file, and need not be compiled into runxc.
    "--no-default-features",
];

/// The programs that users install.
pub const PRODUCTS: [&str; 4] = ["abom", "containerd-shim-runxc-v2", "runxc", "runxc-fn"];
const JSON: &str = "--message-format=json-render-diagnostics";
const STATIC_LINKING: [&str; 3] = ["--", "-C", "target-feature=+crt-static"];

/// Builds and stages everything that runs a container, and the tools of the tests.
pub fn stage() -> Result<()> {
    with_kernel(&paths::stage(), || {
        // Asking for examples turns on the features of dev-dependencies, as `cargo test` does.
        let selection = [&["--examples"], &HOST_PACKAGES[..]].concat();
        install_programs(&paths::stage(), "dev", &selection)
    })
}

/// Builds the products as they are released, and installs them below `prefix`.
pub fn release(prefix: &Path) -> Result<()> {
    let mut selection = PRODUCTS.map(|name| ["--package", name]).concat();
    selection.push("--no-default-features");
    with_kernel(prefix, || install_programs(prefix, "release", &selection))
}

/// Builds and installs the default kernel while `work` goes on.
fn with_kernel(prefix: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    packages::require(NEEDS)?;
    let built = thread::scope(|scope| {
        let built = scope.spawn(kernel::default);
        work()?;
        built.join().expect("the kernel's build does not panic")
    })?;
    kernel::install(&built, prefix, "default")
}

fn install_programs(prefix: &Path, profile: &str, selection: &[&str]) -> Result<()> {
    let _lock = files::lock(&paths::target("stage.lock"))?;
    let build = [&["build", "--bins", "--profile", profile], selection].concat();
    let mut command = cargo();
    if profile == "release" {
        link_statically(&mut command)?;
    }
    for program in built_of_kind(command.args(build).arg(JSON), "bin")? {
        let name = program.file_name().context("cargo named no file")?;
        files::copy(&program, &prefix.join("bin").join(name), 0o755)?;
    }
    let build = [
        "rustc",
        "--profile",
        if profile == "release" {
            "guest"
        } else {
            profile
        },
        "--package",
        "guest-init",
        "--bin",
        "guest-init",
    ];
    for init in executables(&build, "bin", &STATIC_LINKING)? {
        files::copy(&init, &prefix.join("lib/runxc/guest-init"), 0o755)?;
    }
    Ok(())
}

/// Then the programs run on a host whose glibc is older than this machine's.
fn link_statically(cargo: &mut Command) -> Result<()> {
    for (crate_name, library) in [("LIBSECCOMP", "libseccomp.a"), ("LIBCAPNG", "libcap-ng.a")] {
        let path = Command::new("gcc")
            .arg(format!("-print-file-name={library}"))
            .read()?;
        let dir = Path::new(path.trim())
            .parent()
            .filter(|dir| dir.is_absolute());
        let dir =
            dir.with_context(|| format!("a release is linked statically, and needs {library}"))?;
        cargo
            .env(format!("{crate_name}_LINK_TYPE"), "static")
            .env(format!("{crate_name}_LIB_PATH"), dir);
    }
    cargo.env(
        "RUSTC_WORKSPACE_WRAPPER",
        paths::checkout().join("xtask/src/link-statically.sh"),
    );
    Ok(())
}

/// Runs cargo and returns the executables of one kind that it built.
pub fn executables(args: &[&str], kind: &str, last_args: &[&str]) -> Result<Vec<PathBuf>> {
    built_of_kind(cargo().args(args).arg(JSON).args(last_args), kind)
}

fn built_of_kind(cargo: &mut Command, kind: &str) -> Result<Vec<PathBuf>> {
    built_by(cargo, |message| message["target"]["kind"][0] == kind)
}

/// Runs a `cargo test --no-run`, and returns the programs that it would have run.
pub fn test_programs(cargo: &mut Command) -> Result<Vec<PathBuf>> {
    built_by(cargo.arg(JSON), |message| {
        message["profile"]["test"] == true
    })
}

fn built_by(cargo: &mut Command, is_wanted: impl Fn(&Value) -> bool) -> Result<Vec<PathBuf>> {
    Ok(cargo
        .read()?
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(is_wanted)
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect())
}
