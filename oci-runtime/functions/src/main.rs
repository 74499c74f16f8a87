//! Serves HTTP functions and sandboxes from clones of warm containers.

#![forbid(unsafe_code)]

mod admin;
mod bundle;
mod config;
mod functions;
mod host;
mod http;
mod recipe;
mod sandboxes;
mod state;
mod support;
mod warm_up;

use std::env::args_os;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use tokio::runtime::Builder;

use crate::config::Config;
use crate::support::say;

/// A guest that hangs keeps one waiting, and must not hold up the others.
const BLOCKING_THREADS: usize = 8192;

/// Serves HTTP functions and sandboxes from clones of warm containers
#[derive(Parser)]
#[command(name = "runxc-fn", version)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(flatten)]
    serve: Serve,
    #[command(subcommand)]
    command: Option<admin::Command>,
}

#[derive(Args)]
struct Serve {
    /// Only check the file
    #[arg(long)]
    check: bool,
    /// The TOML file that names the functions and the sandboxes' templates
    #[arg(required = true)]
    config: Option<PathBuf>,
}

fn main() -> ExitCode {
    if cfg!(target_feature = "crt-static") {
        runxc_sys::use_built_in_name_services();
    }
    match run(parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// The first release had no commands, so a file may have the name of one.
fn parse() -> Cli {
    let mut args = Vec::from_iter(args_os());
    if args.len() == 2 && Path::new(&args[1]).is_file() {
        args.insert(1, "--".into());
    }
    Cli::parse_from(args)
}

fn run(Cli { serve, command }: Cli) -> Result<()> {
    if let Some(command) = command {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        return runtime.block_on(command.run());
    }
    let path = serve.config.unwrap_or_default();
    let config = Config::load(&path)?;
    if serve.check {
        return host::check(&config);
    }
    let mut builder = Builder::new_multi_thread();
    let runtime = builder.enable_all().max_blocking_threads(BLOCKING_THREADS);
    let runtime = runtime.build().context("cannot start threads")?;
    let served = runtime.block_on(host::serve(config, &path));
    runtime.shutdown_background();
    served
}
