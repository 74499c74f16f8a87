//! `cargo xtask`: sets up, builds, runs and tests runxc. See docs/development.md.

mod bench;
mod build;
mod command;
mod dist;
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
use runxc_kernel::files;

/// Sets up, builds, runs and tests runxc
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what is missing, build, and run a first container through podman
    Run,
    /// Run the linters, the unit tests and the end-to-end tests
    Test(test::Options),
    /// Build, then run a command as root on a KVM host: this machine, or else the testbed
    Host(host::Job),
    /// Run the benchmarks, and write their results to target/bench
    Bench(bench::Options),
    /// Make a Debian package, an RPM and a tarball in target/dist
    Dist,
    /// Build the guest kernel, or work on its patch series
    #[command(subcommand)]
    Kernel(kernel::Task),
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
        Task::Run => first_container(),
        Task::Test(options) => test::run(&options),
        Task::Host(job) => build::stage().and_then(|()| host::run(&job)),
        Task::Bench(options) => bench::run(&options),
        Task::Dist => dist::run().map(|()| 0),
        Task::Kernel(task) => kernel::perform(&task).map(|()| 0),
        Task::Enter(entry) => host::enter(entry),
        Task::Agent => testbed::agent::serve(),
    }
}

fn first_container() -> Result<u8> {
    build::stage()?;
    suite::prepare(&[suite::Suite::at("tests")], false)?;
    let mut job = host::Job::default();
    job.command.extend(["sh".into(), "xtask/src/run.sh".into()]);
    host::run(&job)
}
