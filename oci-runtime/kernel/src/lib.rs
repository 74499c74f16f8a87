//! Builds the guest kernel: Linux 6.12, the patch series and the patcher's core.
//!
//! `cargo xtask` builds the recipe of its checkout, and `runxc kernel build` the one that it carries.

pub mod command;
mod compile;
mod config;
mod deprecated;
pub mod files;
pub mod git;
mod recipe;
mod series;
mod source;
pub mod tools;
mod tree;

use std::fmt::Display;
use std::path::PathBuf;

pub use compile::Kernel;
pub use deprecated::*;
pub use recipe::{RECIPE_DIRS, Recipe};
pub use series::Series;
pub use source::{DEBIAN_PACKAGE, DEBIAN_TARBALL, Source};

/// Where kernels are built, and with what.
pub struct KernelBuilder {
    /// Holds unpacked sources, build trees and finished kernels. It is safe to delete.
    pub cache: PathBuf,
    /// Makes sure of the tools, when they are about to be used.
    pub require: fn(&[tools::Need]) -> anyhow::Result<()>,
}

/// Reports progress on stderr, under the running program's name.
fn say(message: impl Display) {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    eprintln!("{}: {message}", files::name(&program));
}
