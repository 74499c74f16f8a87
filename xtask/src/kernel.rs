//! `cargo xtask kernel`: the guest kernel that this checkout describes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
pub use runxc_kernel::tools::FOR_A_BUILD as NEEDS;
use runxc_kernel::{DEBIAN_PACKAGE, DEBIAN_TARBALL, Kernel, KernelBuilder, Recipe, Source, git};

use crate::command::Run;
use crate::{files, packages, paths};

#[derive(clap::Subcommand)]
pub enum Task {
    /// Build the guest kernel, or find it in the cache, and print its path
    Build {
        /// A config fragment to apply after base.config: a file, or the name of a shipped one
        #[arg(long, value_name = "FRAGMENT")]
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
    let recipe = recipe();
    match task {
        Task::Build { config } => {
            build(config).map(|built| println!("{}", built.vmlinux.display()))
        }
        Task::Check => checkpatch(),
        Task::ToGit { dir } => {
            packages::require(NEEDS)?;
            git::import(
                &source_tree()?,
                &recipe.series()?,
                &recipe.core_files()?,
                dir,
            )
        }
        Task::FromGit { dir } => git::export(dir, &recipe.series_dir()),
    }
}

/// The kernel that RUNXC_KERNEL names, or else the one that this checkout describes.
pub fn default() -> Result<Kernel> {
    match paths::from_env("RUNXC_KERNEL") {
        Some(vmlinux) => Ok(Kernel {
            config: vmlinux.with_file_name("config"),
            vmlinux,
        }),
        None => build(&[]),
    }
}

/// Puts a kernel below `prefix`, where the runxc of that prefix finds it by `name`.
pub fn install(kernel: &Kernel, prefix: &Path, name: &str) -> Result<()> {
    let dir = prefix.join("lib/runxc/kernels").join(name);
    files::copy(&recipe().interface(), &dir.join("interface"), 0o644)?;
    if kernel.config.exists() {
        files::copy(&kernel.config, &dir.join("config"), 0o644)?;
    }
    files::copy(&kernel.vmlinux, &dir.join("vmlinux"), 0o644)
}

/// Finds Linux's source, and installs Debian's package if that is the one to be used.
pub fn source() -> Result<Source> {
    let named = paths::from_env("RUNXC_KERNEL_SOURCE");
    if named.is_none() && !Path::new(DEBIAN_TARBALL).exists() && packages::is_debian() {
        packages::install_available(&[DEBIAN_PACKAGE.to_owned()])?;
    }
    Source::find(named.as_deref())
}

/// Linux without the series.
pub fn source_tree() -> Result<PathBuf> {
    source()?.tree(&builder()?)
}

pub fn build(fragments: &[PathBuf]) -> Result<Kernel> {
    let name = fragments
        .last()
        .map_or("default".into(), |last| files::name(last));
    builder()?.build(&name, &source()?, &recipe(), fragments)
}

fn builder() -> Result<KernelBuilder> {
    Ok(KernelBuilder {
        cache: paths::cache()?,
        require: packages::require,
    })
}

fn recipe() -> Recipe {
    Recipe(paths::checkout().to_owned())
}

/// Checks that the series applies and keeps to the kernel's style.
pub fn checkpatch() -> Result<()> {
    packages::require(NEEDS)?;
    let series = recipe().series()?;
    ensure!(!series.patches.is_empty(), "the series is empty");
    let tree = source_tree()?;
    series.check(&tree)?;
    Command::new("perl")
        .arg(tree.join("scripts/checkpatch.pl"))
        .arg("--root")
        .arg(&tree)
        // A sign-off and a MAINTAINERS entry are for patches that are sent upstream.
        .args(["--no-signoff", "--ignore", "FILE_PATH_CHANGES"])
        .args(["--quiet", "--show-types"])
        .args(series.patches.iter().map(|patch| &patch.name))
        // It reads a .checkpatch.conf from here.
        .current_dir(recipe().series_dir())
        .run()
        .context("checkpatch.pl objects to the series")
}
