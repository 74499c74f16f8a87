//! The guest kernel: Linux 6.12, the patch series and the patcher's core.

mod compile;
mod config;
mod git;
mod series;
mod source;
mod tree;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::Run;
use crate::packages::{self, Need};
use crate::{files, paths};
use config::Config;
use series::Series;
use source::Source;

pub const NEEDS: &[Need] = &[
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("git", "git"),
    ("libc6-dev", "stdio.h"),
    ("libelf-dev", "gelf.h"),
    ("make", "make"),
    ("perl", "perl"),
    ("xz-utils", "xz"),
];

/// Where the patcher's core lies in the kernel's tree.
const CORE_DIR: &str = "arch/x86/xlibos/core";

#[derive(clap::Subcommand)]
pub enum Task {
    /// Build the guest kernel, or find it in the cache, and print its path
    Build {
        /// A config fragment to apply after base.config
        #[arg(long, value_name = "FILE")]
        config: Vec<PathBuf>,
    },
    /// Run the kernel's checkpatch.pl on the series
    Check,
    /// Make a git repository of Linux with one commit for each patch
    ToGit { dir: PathBuf },
    /// Replace the series with the commits of such a repository
    FromGit { dir: PathBuf },
}

pub fn perform(task: &Task) -> Result<()> {
    match task {
        Task::Build { config } => build(config).map(|path| println!("{}", path.display())),
        Task::Check => checkpatch(),
        Task::ToGit { dir } => {
            packages::require(NEEDS)?;
            let series = Series::read(&series_dir())?;
            git::import(&source_tree()?, &series, &core_files()?, dir)
        }
        Task::FromGit { dir } => git::export(dir, &series_dir()),
    }
}

/// The kernel that RUNXC_KERNEL names, or else the one that this checkout describes.
pub fn vmlinux() -> Result<PathBuf> {
    match paths::from_env("RUNXC_KERNEL") {
        Some(path) => Ok(path),
        None => build(&[]),
    }
}

/// Gets Debian's source package, if that is the source to be used.
pub fn install_source() -> Result<()> {
    Source::find().map(drop)
}

/// Linux without the series.
pub fn source_tree() -> Result<PathBuf> {
    Source::find()?.tree()
}

fn build(extra_fragments: &[PathBuf]) -> Result<PathBuf> {
    let series = Series::read(&series_dir())?;
    let base = [series_dir().join("config/base.config")];
    let config = Config::read(&[&base, extra_fragments].concat())?;
    let mut core = tree::Changes::new();
    for path in core_files()? {
        let place = format!("{CORE_DIR}/{}", files::name(&path));
        core.insert(place, Some(tree::File::read(&path)?));
    }
    compile::cached(&Source::find()?, &series, core, &config)
}

fn series_dir() -> PathBuf {
    paths::checkout().join("xlibos-patches")
}

fn core_files() -> Result<Vec<PathBuf>> {
    let dir = paths::checkout().join("abom/core");
    if !dir.exists() {
        return Ok(Vec::new());
    }
    let mut sources = files::list(&dir)?;
    sources.retain(|path| path.extension().is_some_and(|end| end == "c" || end == "h"));
    Ok(sources)
}

/// Checks that the series applies and keeps to the kernel's style.
pub fn checkpatch() -> Result<()> {
    packages::require(NEEDS)?;
    let series = Series::read(&series_dir())?;
    ensure!(!series.patches.is_empty(), "the series is empty");
    let tree = source_tree()?;
    series.apply(&tree)?;
    Command::new("perl")
        .arg(tree.join("scripts/checkpatch.pl"))
        .arg("--root")
        .arg(&tree)
        // A sign-off and a MAINTAINERS entry are for patches that are sent upstream.
        .args(["--no-signoff", "--ignore", "FILE_PATH_CHANGES"])
        .args(["--quiet", "--show-types"])
        .args(series.patches.iter().map(|patch| &patch.name))
        // It reads a .checkpatch.conf from here.
        .current_dir(series_dir())
        .run()
        .context("checkpatch.pl objects to the series")
}
