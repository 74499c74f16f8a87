//! runc's command line, for containers in micro-VMs.

#![forbid(unsafe_code)]

mod commands;
mod global;
mod logging;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;
use crate::global::Global;

/// Runs OCI containers in KVM micro-VMs
#[derive(Parser)]
#[command(
    name = "runxc",
    disable_version_flag = true,
    arg_required_else_help = true
)]
struct Cli {
    #[command(flatten)]
    global: Global,
    /// Print the version
    #[arg(short, long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

fn main() -> ExitCode {
    if cfg!(target_feature = "crt-static") {
        runxc_sys::use_built_in_name_services();
    }
    let cli = Cli::parse();
    let command = match cli.command {
        Some(command) if !cli.version => command,
        None if !cli.version => {
            eprintln!("runxc: a command is missing; see `runxc --help`");
            return ExitCode::from(2);
        }
        _ => Command::Version,
    };
    let failure = command.failure_status();
    let status = logging::start(&cli.global).and_then(|()| command.run(&cli.global));
    ExitCode::from(status.unwrap_or_else(|error| {
        logging::fatal(&error);
        failure
    }))
}
