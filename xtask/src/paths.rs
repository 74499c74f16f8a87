//! Where xtask finds and keeps things.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The top of the source tree.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask/ lies inside the checkout")
}

/// A file or directory that xtask makes for this checkout.
pub fn target(name: &str) -> PathBuf {
    checkout().join("target").join(name)
}

/// The products, laid out as they are when installed.
pub fn stage() -> PathBuf {
    target("stage")
}

/// The path in an environment variable, unless that is unset or empty.
pub fn from_env(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

/// The directory for what is slow to make and shared between checkouts.
pub fn cache() -> Result<PathBuf> {
    let dir = from_env("RUNXC_CACHE")
        .or_else(|| Some(from_env("XDG_CACHE_HOME")?.join("runxc")))
        .or_else(|| Some(from_env("HOME")?.join(".cache/runxc")))
        .context("set HOME or RUNXC_CACHE to say where kernels are cached")?;
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir.canonicalize()?)
}
