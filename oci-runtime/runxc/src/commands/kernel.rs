//! `kernel build`, `list` and `remove`.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use include_dir::{Dir, include_dir};
use runxc_kernel::{KernelBuilder, RECIPE_DIRS, Recipe, Source, files, tools};
use runxc_lifecycle::{Kernels, Settings};
use serde_json::{Value, json};

use super::{Format, print, print_table};

/// The content of the [`RECIPE_DIRS`], so that no checkout is needed.
static RECIPE: [Dir; 2] = [
    include_dir!("$CARGO_MANIFEST_DIR/../../xlibos-patches"),
    include_dir!("$CARGO_MANIFEST_DIR/../../abom/core"),
];

#[derive(Subcommand)]
pub enum Kernel {
    /// Compile a guest kernel, and install it for `io.runxc.kernel=NAME`
    Build {
        #[arg(default_value = "default")]
        name: String,
        /// Options to apply over the default config: a file, `ipvs` or `uniprocessor`
        #[arg(long, value_name = "FRAGMENT")]
        config: Vec<PathBuf>,
        /// A clean Linux 6.12 tree or tarball [default: Debian's linux-source-6.12, or a download from kernel.org]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
    },
    /// List the installed kernels
    List {
        #[arg(short, long, value_enum, default_value = "table")]
        format: Format,
    },
    /// Remove a kernel that `build` installed
    Remove { name: String },
}

impl Kernel {
    pub fn run(self) -> Result<()> {
        let kernels = Kernels::new(&Settings::load()?)?;
        match self {
            Self::Build {
                name,
                config,
                source,
            } => build(&kernels, &name, &config, source),
            Self::List { format } => list(&kernels, format),
            Self::Remove { name } => Ok(kernels.remove(&name)?),
        }
    }
}

fn build(
    kernels: &Kernels,
    name: &str,
    fragments: &[PathBuf],
    source: Option<PathBuf>,
) -> Result<()> {
    kernels.check_room(name)?;
    let source = Source::find(source.or(path_in("RUNXC_KERNEL_SOURCE")).as_deref())?;
    let unpacked = tempfile::tempdir().context("cannot make a temporary directory")?;
    for (dir, content) in RECIPE_DIRS.iter().zip(&RECIPE) {
        let dir = unpacked.path().join(dir);
        files::create_dir(&dir)?;
        content
            .extract(&dir)
            .context("cannot unpack the patch series")?;
    }
    let builder = KernelBuilder {
        cache: cache()?,
        require: tools::check,
    };
    let built = builder.build(name, &source, &Recipe(unpacked.path().into()), fragments)?;
    let dir = kernels.install(name, &built.vmlinux, &built.config)?.folder;
    print(format_args!(
        "The kernel {name:?} is installed in {}.",
        dir.display()
    ))
}

fn cache() -> Result<PathBuf> {
    let is_root = rustix::process::geteuid().is_root();
    let dir = path_in("RUNXC_CACHE")
        .or_else(|| is_root.then(|| "/var/cache/runxc".into()))
        .or_else(|| Some(path_in("XDG_CACHE_HOME")?.join("runxc")))
        .or_else(|| Some(env::home_dir()?.join(".cache/runxc")))
        .context("set HOME or RUNXC_CACHE to say where to build")?;
    Ok(std::path::absolute(dir)?)
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

fn list(kernels: &Kernels, format: Format) -> Result<()> {
    let describe = |kernel: runxc_lifecycle::Kernel| {
        json!({
            "name": kernel.name,
            "linux": kernel.linux_version(),
            "status": if kernel.open().is_ok() { "ready" } else { "unusable" },
            "folder": kernel.folder.to_string_lossy(),
        })
    };
    let all = kernels.list().into_iter().map(describe);
    let row = |kernel: Value| {
        ["name", "linux", "status", "folder"]
            .map(|key| kernel[key].as_str().unwrap_or("-").to_owned())
    };
    match format {
        Format::Json => print(Value::from_iter(all)),
        Format::Table => print_table(["NAME", "LINUX", "STATUS", "FOLDER"], all.map(row)),
    }
}
