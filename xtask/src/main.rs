//! `cargo xtask`: sets up, builds, runs and tests runxc. See docs/development.md.

mod build;
mod command;
mod files;
mod host;
mod kernel;
mod packages;
mod paths;
mod suite;
mod test;
mod testbed;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Sets up, builds, runs and tests runxc
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the linters, the unit tests and the end-to-end tests
    Test(test::Options),
    /// Build, then run a command as root on a KVM host: this machine, or else the testbed
    Host(host::Job),
    #[command(hide = true)]
    Enter(host::Entry),
    #[command(hide = true)]
    Agent,
}

fn main() -> ExitCode {
    match perform(Task::parse()) {
        Ok(status) => status.into(),
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<u8> {
    match task {
        Task::Test(options) => test::run(&options),
        Task::Host(job) => build::stage().and_then(|()| host::run(&job)),
        Task::Enter(entry) => host::enter(entry),
        Task::Agent => testbed::agent::serve(),
    }
}
