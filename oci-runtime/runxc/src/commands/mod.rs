//! One file for each command that is more than a call to the library.

mod check;
mod checkpoint;
mod create;
mod events;
mod exec;
mod kernel;
mod kill;
mod list;
mod manual;
mod migrate;
mod ps;
mod service;
mod spec;
mod template;
mod update;

use std::fmt::Display;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Subcommand, ValueEnum};
use runxc_lifecycle::{OCI_VERSION, features};

use crate::global::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Say whether this host can run X-Containers
    Check {
        /// Also print what a bug report needs
        #[arg(long)]
        report: bool,
    },
    /// Save a running container to a directory
    Checkpoint(checkpoint::Checkpoint),
    /// Print a script that completes runxc's commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Set a container up from a bundle, ready for `start`
    Create(create::Create),
    /// Remove a container that has stopped
    Delete {
        /// Kill it if it is running, and succeed if it does not exist
        #[arg(short, long)]
        force: bool,
        id: String,
    },
    /// Print a container's counters and OOM kills as lines of JSON
    Events(events::Events),
    /// Run another process in a container
    Exec(exec::Exec),
    /// Print what this runtime implements
    Features,
    /// Build, list and remove guest kernels
    #[command(subcommand)]
    Kernel(kernel::Kernel),
    /// Send a signal to a container's first process
    Kill(kill::Kill),
    /// List the containers
    List(list::List),
    /// Write the man pages to a directory
    #[command(hide = true)]
    ManPages { dir: PathBuf },
    /// Move a running container to another host
    #[command(subcommand)]
    Migrate(migrate::Migrate),
    /// Freeze a container's processes
    Pause { id: String },
    /// List a container's processes
    Ps(ps::Ps),
    /// Start a container from a checkpoint
    Restore(checkpoint::Restore),
    /// Thaw a paused container
    Resume { id: String },
    /// Create and start a container, wait for it, and delete it
    Run(create::Run),
    /// Write a config.json to start from
    Spec(spec::Spec),
    /// Run the command of a created container
    Start { id: String },
    /// Print a container's state
    State { id: String },
    /// List, remove and prepare the booted kernels that containers start from
    #[command(subcommand)]
    Template(template::Template),
    /// Change a container's limits
    Update(update::Update),
    #[command(skip)]
    Version,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

impl Command {
    /// Returns the exit status.
    pub fn run(self, global: &Global) -> Result<u8> {
        let runtime = global.runtime();
        match self {
            Self::Exec(exec) => return exec.run(&runtime),
            Self::Run(run) => return run.run(global, None),
            Self::Restore(restore) => return restore.run(global),
            Self::Checkpoint(checkpoint) => checkpoint.run(&runtime)?,
            Self::Migrate(migrate) => return migrate.run(global),
            Self::Check { report } => check::run(report)?,
            Self::Completions { shell } => manual::completions(shell)?,
            Self::Create(create) => create.run(&runtime, global)?,
            Self::Delete { force, id } => runtime.delete(&id, force)?,
            Self::Events(events) => events.run(&runtime)?,
            Self::Features => print(format_args!("{:#}", features()))?,
            Self::Kernel(kernel) => kernel.run()?,
            Self::Kill(kill) => kill.run(&runtime)?,
            Self::List(list) => list.run(&runtime)?,
            Self::ManPages { dir } => manual::man_pages(&dir)?,
            Self::Pause { id } => runtime.open(&id)?.pause()?,
            Self::Ps(ps) => ps.run(&runtime)?,
            Self::Resume { id } => runtime.open(&id)?.resume()?,
            Self::Spec(spec) => spec.run()?,
            Self::Start { id } => service::start(&mut runtime.open(&id)?, true)?,
            Self::State { id } => print(format_args!("{:#}", list::describe(&runtime.open(&id)?)))?,
            Self::Template(template) => template.run()?,
            Self::Update(update) => update.run(&runtime)?,
            Self::Version => print(format_args!(
                "runxc version {}\nspec: {OCI_VERSION}",
                env!("CARGO_PKG_VERSION")
            ))?,
        }
        Ok(0)
    }

    /// As in runc, a failed `exec` stands apart from a process that exits with 1.
    pub fn failure_status(&self) -> u8 {
        if matches!(self, Self::Exec(_)) {
            255
        } else {
            1
        }
    }
}

/// Unlike `println!`, does not panic when the reader has gone.
fn print(text: impl Display) -> Result<()> {
    stdout()
        .write_all(format!("{text}\n").as_bytes())
        .context("cannot write to stdout")
}

fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let rows: Vec<_> = [header.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}   "));
        print(cells.collect::<String>().trim_end())
    })
}
