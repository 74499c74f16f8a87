//! Formatters and linters.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::tally::Tally;
use crate::command::{Run, cargo, script};
use crate::packages::{self, Need};
use crate::suite::C_WARNINGS;
use crate::{build, files, kernel, paths};

pub const NEEDS: &[Need] = &[
    ("npm", "npm"),
    ("perl", "perl"),
    ("python3-pip", "pip3"),
    ("shellcheck", "shellcheck"),
];

pub fn run(tally: &mut Tally) -> Result<()> {
    packages::require(&[NEEDS, build::NEEDS].concat())?;
    tally.check("rustfmt", rustfmt());
    tally.check("clippy", clippy());
    tally.check("layers", super::layers::check());
    tally.check("shellcheck", shellcheck());
    tally.check("ruff", script_linter("ruff", "py"));
    tally.check("eslint", script_linter("eslint", "mjs"));
    tally.check("C analyzer", analyze_c());
    tally.check("checkpatch", kernel::checkpatch());
    Ok(())
}

/// Adds a part of the toolchain that a minimal Rust installation lacks.
fn require_component(component: &str, subcommand: &str) -> Result<()> {
    let probe = cargo().args([subcommand, "--version"]).output();
    if probe.is_ok_and(|probe| probe.status.success()) {
        return Ok(());
    }
    eprintln!("xtask: installing the Rust component {component}");
    Command::new("rustup")
        .args(["component", "add", component])
        .run()
}

fn rustfmt() -> Result<()> {
    require_component("rustfmt", "fmt")?;
    cargo().args(["fmt", "--all", "--check"]).run()
}

fn clippy() -> Result<()> {
    require_component("clippy", "clippy")?;
    // The end-to-end tests have `test = false`. Cargo's groups of targets leave such a test out,
    // even when it is named beside them.
    for targets in ["--all-targets", "--test=e2e"] {
        cargo()
            .args(["clippy", "--quiet", "--workspace", "--no-default-features"])
            .args([targets, "--", "--deny", "warnings"])
            .run()?;
    }
    Ok(())
}

fn shellcheck() -> Result<()> {
    let mut scripts = sources(".", "sh")?;
    scripts.push(paths::checkout().join(".ci/run"));
    Command::new("shellcheck").args(scripts).run()
}

/// Python and JavaScript are used only by tests, so they have no type checker.
fn script_linter(name: &str, extension: &str) -> Result<()> {
    let mut lint = script(include_str!("script-linter.sh"));
    lint.arg(name).arg(paths::cache()?.join("linters"));
    lint.args(sources(".", extension)?)
        .current_dir(paths::checkout())
        .run()
}

/// The patcher's core. Guest programs get the same flags when they are built.
fn analyze_c() -> Result<()> {
    for source in sources("abom/core", "c")? {
        Command::new("gcc")
            .args(["-O2", "-ffreestanding", "-fanalyzer", "-S", "-o/dev/null"])
            .args(C_WARNINGS)
            .arg(source)
            .run()?;
    }
    Ok(())
}

/// The project's files below `dir` whose names end in `.extension`.
fn sources(dir: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let mut pending = vec![paths::checkout().join(dir)];
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() && !path.is_symlink() {
            if !matches!(files::name(&path).as_str(), "target" | ".git") {
                pending.extend(files::list(&path)?);
            }
        } else if path.extension().is_some_and(|end| end == extension) {
            found.push(path);
        }
    }
    Ok(found)
}
