//! Shell completions and man pages, made from the command line's own description.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::print;
use crate::Cli;

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "runxc", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}

pub fn man_pages(dir: &Path) -> Result<()> {
    clap_mangen::generate_to(Cli::command().version(env!("CARGO_PKG_VERSION")), dir)
        .with_context(|| format!("cannot write to {}", dir.display()))
}
