//! `cargo xtask test`: linters, unit tests, fuzz targets and end-to-end tests.

mod end_to_end;
mod fuzz;
mod hosts;
mod layers;
mod lint;
mod repeats;
mod tally;
mod warm_up;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hosts::Host;
use tally::Tally;

use crate::command::{Run, cargo, exit_code, script};
use crate::{build, packages, paths};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Add the long tests, and the stages `hosts`, `api` and `release`
    #[arg(long)]
    full: bool,
    /// Run one stage only
    #[arg(long, value_name = "STAGE")]
    only: Option<Stage>,
    /// Run the end-to-end tests on another kind of host: those meant for it, unless filters name others
    #[arg(long, value_name = "HOST")]
    on: Option<Host>,
    /// Run only the end-to-end tests, or fuzz targets, whose names contain one of these, such as `libos::signals`
    filters: Vec<String>,
    /// Options for Rust's test runner, such as `--nocapture` or `--skip NAME`
    #[arg(last = true)]
    runner_options: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Stage {
    Lint,
    Unit,
    Fuzz,
    E2e,
    Hosts,
    Api,
    Release,
}

pub fn run(options: &Options) -> Result<u8> {
    let filtered = (!options.filters.is_empty() || options.on.is_some()).then_some(Stage::E2e);
    let only = options.only.or(filtered);
    let mut tally = Tally::default();
    let mut perform = |stage| run_stage(stage, options, &mut tally);
    match only {
        Some(stage) => perform(stage),
        None => {
            warm_up::during(options.full, || {
                perform(Stage::Lint);
                perform(Stage::Unit);
                perform(Stage::Fuzz);
            });
            perform(Stage::E2e);
            if options.full {
                perform(Stage::Hosts);
                perform(Stage::Api);
                perform(Stage::Release);
            }
        }
    }
    ensure!(!tally.is_empty(), "no test has such a name");
    println!("\n{tally}");
    Ok(tally.has_failures().into())
}

fn run_stage(stage: Stage, options: &Options, tally: &mut Tally) {
    let start = Instant::now();
    let (name, result) = match stage {
        Stage::Lint => ("linters", lint::run(tally)),
        Stage::Unit => ("unit tests", unit(options, tally)),
        Stage::E2e => ("end-to-end tests", end_to_end::run(options, tally)),
        Stage::Hosts => (
            "tests on other hosts",
            end_to_end::run_on_other_hosts(options, tally),
        ),
        Stage::Fuzz => ("fuzz targets", fuzz::run(&options.filters, tally)),
        Stage::Api => ("checks of the public API", api(tally)),
        Stage::Release => (
            "tests of the release",
            end_to_end::run_on_release(options, tally),
        ),
    };
    if result.is_err() {
        tally.check(&format!("set-up of the {name}"), result);
    }
    eprintln!("xtask: the {name} took {} s", start.elapsed().as_secs());
}

impl Options {
    fn runner_args(&self) -> Vec<&str> {
        let mut args: Vec<_> = self.filters.iter().map(String::as_str).collect();
        if let Some(host) = self.on.filter(|_| args.is_empty()) {
            args.extend(host.filters());
        }
        args.extend(self.runner_options.iter().map(String::as_str));
        args.extend(self.full.then_some("--include-ignored"));
        args
    }

    fn full_flag(&self) -> &'static str {
        if self.full { "1" } else { "0" }
    }
}

fn unit(options: &Options, tally: &mut Tally) -> Result<()> {
    packages::require(build::NEEDS)?;
    let selections: [&[&str]; 3] = [
        &build::HOST_PACKAGES,
        &["--package", "guest-init"],
        &["--package", "xtask"],
    ];
    for selection in selections {
        let mut test = cargo();
        test.args(["test", "--no-fail-fast"]).args(selection);
        test.arg("--").args(options.runner_args());
        test.env("RUNXC_FULL", options.full_flag());
        let shown = show("the unit tests", &mut test)?;
        tally.add_run("the unit tests", &shown.stdout, shown.status == 0);
    }
    Ok(())
}

fn api(tally: &mut Tally) -> Result<()> {
    packages::require(build::NEEDS)?;
    let mut check = script(include_str!("api.sh"));
    tally.check("released API", check.current_dir(paths::checkout()).run());
    Ok(())
}

struct Shown {
    stdout: String,
    stderr: String,
    status: u8,
}

/// Runs a test program, showing its output as it comes.
fn show(name: &str, command: &mut Command) -> Result<Shown> {
    command.stdin(Stdio::null());
    let child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = child.with_context(|| format!("cannot start {name}"))?;
    let (stdout, stderr) = (child.stdout.take().zip(child.stderr.take())).context("no pipe")?;
    let stderr = thread::spawn(|| tee(stderr, io::stderr()));
    Ok(Shown {
        stdout: tee(stdout, io::stdout())?,
        stderr: stderr.join().expect("copying does not panic")?,
        status: exit_code(child.wait()?),
    })
}

fn tee(source: impl Read, mut sink: impl Write) -> io::Result<String> {
    let mut all = String::new();
    for line in BufReader::new(source).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        sink.write_all(line.as_bytes())?;
        all.push_str(&line);
    }
    Ok(all)
}
