//! The guest kernel.

use std::path::PathBuf;

use anyhow::{Context, Result};

pub fn vmlinux() -> Result<PathBuf> {
    std::env::var_os("RUNXC_KERNEL")
        .map(PathBuf::from)
        .context("set RUNXC_KERNEL to a guest kernel")
}
