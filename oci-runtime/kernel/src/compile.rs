//! Configures and compiles the kernel, and keeps the results.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::command::Run;
use crate::config::{Config, Wishes};
use crate::tree::{self, Changes};
use crate::{KernelBuilder, Recipe, Source, files, say, tools};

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

/// The files of a finished kernel.
pub struct Kernel {
    pub vmlinux: PathBuf,
    pub config: PathBuf,
}

impl KernelBuilder {
    /// Returns the kernel for these inputs, and builds it if the cache has none. Builds under
    /// one `name` reuse each other's object files.
    pub fn build(
        &self,
        name: &str,
        source: &Source,
        recipe: &Recipe,
        fragments: &[PathBuf],
    ) -> Result<Kernel> {
        let (series, core, wishes) = (recipe.series()?, recipe.core()?, recipe.wishes(fragments)?);
        let (source_key, config_text) = (source.key()?, wishes.merged().text());
        let mut inputs = vec![source_key.as_bytes(), config_text.as_bytes()];
        inputs.extend(MAKE_VARIABLES.map(str::as_bytes));
        inputs.extend(series.patches.iter().map(|patch| &patch.text[..]));
        for (name, file) in &core {
            inputs.push(name.as_bytes());
            inputs.extend(file.iter().map(|file| &file.content[..]));
        }
        let kernels = self.cache.join("kernels");
        let result = kernels.join(files::cache_key(inputs));
        let kernel = Kernel {
            vmlinux: result.join("vmlinux"),
            config: result.join("config"),
        };
        if kernel.vmlinux.exists() {
            return Ok(kernel);
        }

        (self.require)(tools::FOR_A_BUILD)?;
        let pristine = source.tree(self)?;
        let work = self.cache.join("kernel-builds").join(source_key);
        let _lock = files::lock(&work.join("lock"))?;
        if kernel.vmlinux.exists() {
            return Ok(kernel);
        }
        let mut changes = series.apply(&pristine)?;
        changes.extend(core);
        let objects = match name {
            "default" => work.join("objects"),
            _ => work.join(format!("objects-{name}")),
        };
        compile(&work.join("tree"), &objects, &pristine, &changes, &wishes)?;

        forget_oldest(&kernels)?;
        for (from, to) in [(".config", &kernel.config), ("vmlinux", &kernel.vmlinux)] {
            files::write(to, &files::read(&objects.join(from))?, 0o644)?;
        }
        Ok(kernel)
    }
}

/// Brings the patched `tree` and its build in `objects` up to date.
fn compile(
    tree: &Path,
    objects: &Path,
    pristine: &Path,
    changes: &Changes,
    wishes: &Wishes,
) -> Result<()> {
    ensure!(
        !pristine.join(".config").exists(),
        "{} has been built in; run `make mrproper` there, or name a clean tree",
        pristine.display()
    );
    say(format_args!(
        "building the guest kernel in {}",
        objects.display()
    ));
    tree::update(tree, pristine, changes)?;
    files::create_dir(objects)?;
    let make = |target: &str| {
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let mut make = Command::new("make");
        make.arg(format!("O={}", objects.display()));
        make.args([&format!("--jobs={jobs}"), target]);
        make.args(MAKE_VARIABLES).current_dir(tree);
        make.env_remove("MAKEFLAGS").env_remove("KCONFIG_CONFIG");
        make.die_with_parent();
        make
    };

    let dot_config = [objects.join(".config")];
    make("tinyconfig").read()?;
    let mut merged = Config::read(&dot_config)?;
    merged.merge(&wishes.merged());
    files::write(&dot_config[0], merged.text().as_bytes(), 0o644)?;
    make("olddefconfig").read()?;
    for change in wishes.check(&Config::read(&dot_config)?)? {
        say(format_args!("as a result of the fragments, {change}"));
    }
    run_with_progress(&mut make("vmlinux"))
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
            say(format_args!(
                "kernel: {compiled} files after {seconds} s, now {file}"
            ));
        }
    }
    ensure!(child.wait()?.success(), "the kernel does not compile");
    let seconds = start.elapsed().as_secs();
    say(format_args!(
        "kernel: done, {compiled} files in {seconds} s"
    ));
    Ok(())
}

fn forget_oldest(kernels: &Path) -> Result<()> {
    files::create_dir(kernels)?;
    let mut built = files::list(kernels)?;
    built.sort_by_key(|dir| fs::metadata(dir).and_then(|dir| dir.modified()).ok());
    let mut surplus = built.iter().rev().skip(KERNELS_KEPT - 1);
    surplus.try_for_each(|dir| files::remove_dir(dir))
}
