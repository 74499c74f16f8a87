//! Configures and compiles the kernel, and keeps the results.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::config::Config;
use super::series::Series;
use super::source::Source;
use super::tree::{self, Changes};
use crate::command::Run;
use crate::{files, packages, paths};

/// The same inputs give the same kernel, whoever builds it and whenever.
const MAKE_VARIABLES: [&str; 6] = [
    "ARCH=x86_64",
    "KBUILD_BUILD_HOST=runxc",
    "KBUILD_BUILD_TIMESTAMP=Thu Jan  1 00:00:00 UTC 2026",
    "KBUILD_BUILD_USER=runxc",
    "KBUILD_BUILD_VERSION=1",
    "LOCALVERSION=",
];
const KERNELS_KEPT: usize = 10;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

/// Returns the vmlinux for these inputs, and builds it if the cache has none.
pub fn cached(source: &Source, series: &Series, core: Changes, config: &Config) -> Result<PathBuf> {
    let (source_key, config_text) = (source.key()?, config.text());
    let mut inputs = vec![source_key.as_bytes(), config_text.as_bytes()];
    inputs.extend(MAKE_VARIABLES.map(str::as_bytes));
    inputs.extend(series.patches.iter().map(|patch| &patch.text[..]));
    for (name, file) in &core {
        inputs.push(name.as_bytes());
        inputs.extend(file.iter().map(|file| &file.content[..]));
    }
    let kernels = paths::cache()?.join("kernels");
    let result = kernels.join(files::cache_key(inputs));
    let vmlinux = result.join("vmlinux");
    if vmlinux.exists() {
        return Ok(vmlinux);
    }

    packages::require(super::NEEDS)?;
    let pristine = source.tree()?;
    let work = paths::cache()?.join("kernel-builds").join(source_key);
    let _lock = files::lock(&work.join("lock"))?;
    if vmlinux.exists() {
        return Ok(vmlinux);
    }
    let mut changes = series.apply(&pristine)?;
    changes.extend(core);
    let objects = build(&work, &pristine, &changes, config)?;

    forget_oldest(&kernels)?;
    for (from, to) in [(".config", "config"), ("vmlinux", "vmlinux")] {
        files::write(&result.join(to), &files::read(&objects.join(from))?, 0o644)?;
    }
    Ok(vmlinux)
}

/// Brings the build in `work` up to date, and returns its output folder.
fn build(work: &Path, pristine: &Path, changes: &Changes, config: &Config) -> Result<PathBuf> {
    ensure!(
        !pristine.join(".config").exists(),
        "{} has been built in; run `make mrproper` there, or name a clean tree",
        pristine.display()
    );
    let (tree, objects) = (work.join("tree"), work.join("objects"));
    eprintln!("xtask: building the guest kernel in {}", work.display());
    tree::update(&tree, pristine, changes)?;
    files::create_dir(&objects)?;
    let make = |target: &str| {
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let mut make = Command::new("make");
        make.arg(format!("O={}", objects.display()));
        make.args([&format!("--jobs={jobs}"), target]);
        make.args(MAKE_VARIABLES).current_dir(&tree);
        make.env_remove("MAKEFLAGS").env_remove("KCONFIG_CONFIG");
        make.die_with_parent();
        make
    };

    let dot_config = [objects.join(".config")];
    make("tinyconfig").read()?;
    let mut merged = Config::read(&dot_config)?;
    merged.merge(config);
    files::write(&dot_config[0], merged.text().as_bytes(), 0o644)?;
    make("olddefconfig").read()?;
    config.check_kept_in(&Config::read(&dot_config)?)?;

    run_with_progress(&mut make("vmlinux"))?;
    Ok(objects)
}

/// Sums up make's line for each file. Warnings and errors pass through on stderr.
fn run_with_progress(make: &mut Command) -> Result<()> {
    let child = make.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("cannot run make")?;
    let start = Instant::now();
    let (mut compiled, mut reported) = (0, start);
    for line in BufReader::new(child.stdout.take().context("no pipe")?).lines() {
        let line = line?;
        let Some(("CC" | "AS", file)) = line.trim().split_once(' ') else {
            continue;
        };
        compiled += 1;
        if reported.elapsed() >= PROGRESS_INTERVAL {
            reported = Instant::now();
            let (seconds, file) = (start.elapsed().as_secs(), file.trim());
            eprintln!("xtask: kernel: {compiled} files after {seconds} s, now {file}");
        }
    }
    ensure!(child.wait()?.success(), "the kernel does not compile");
    let seconds = start.elapsed().as_secs();
    eprintln!("xtask: kernel: done, {compiled} files in {seconds} s");
    Ok(())
}

fn forget_oldest(kernels: &Path) -> Result<()> {
    files::create_dir(kernels)?;
    let mut built = files::list(kernels)?;
    built.sort_by_key(|dir| fs::metadata(dir).and_then(|dir| dir.modified()).ok());
    let mut surplus = built.iter().rev().skip(KERNELS_KEPT - 1);
    surplus.try_for_each(|dir| files::remove_dir(dir))
}
