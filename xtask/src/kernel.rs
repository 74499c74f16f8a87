//! The guest kernel.

use std::path::PathBuf;

use anyhow::{Context, Result};

pub fn vmlinux() -> Result<PathBuf> {
    std::env::var_os("RUNXC_KERNEL")
        .map(PathBuf::from)
        .context("set RUNXC_KERNEL to a guest kernel")
}

pub fn source_tree() -> Result<PathBuf> {
    std::env::var_os("RUNXC_KERNEL_SOURCE")
        .map(PathBuf::from)
        .context("set RUNXC_KERNEL_SOURCE to a Linux 6.12 tree")
}

pub fn checkpatch() -> Result<()> {
    anyhow::bail!("the series cannot be checked yet")
}
