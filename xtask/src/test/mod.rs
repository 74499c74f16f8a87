//! `cargo xtask test`: linters, unit tests and end-to-end tests.

mod lint;
mod tally;
mod warm_up;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, cargo, exit_code};
use crate::suite::{self, Suite};
use crate::{build, host, kernel, packages};
use tally::Tally;

/// How often the end-to-end tests may start, in the testbed, whose emulator has faults of its own.
const ATTEMPTS: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Add the long tests
    #[arg(long)]
    full: bool,
    /// Run one stage only
    #[arg(long, value_name = "STAGE")]
    only: Option<Stage>,
    /// Run only the end-to-end tests whose names contain one of these, such as `libos::signals`
    filters: Vec<String>,
    /// Options for Rust's test runner, such as `--nocapture` or `--skip NAME`
    #[arg(last = true)]
    runner_options: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Stage {
    Lint,
    Unit,
    E2e,
}

pub fn run(options: &Options) -> Result<u8> {
    let filtered = (!options.filters.is_empty()).then_some(Stage::E2e);
    let only = options.only.or(filtered);
    let mut tally = Tally::default();
    let mut perform = |stage| run_stage(stage, options, &mut tally);
    match only {
        Some(stage) => perform(stage),
        None => {
            warm_up::during(options.full, || {
                perform(Stage::Lint);
                perform(Stage::Unit);
            });
            perform(Stage::E2e);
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
        Stage::E2e => ("end-to-end tests", end_to_end(options, tally)),
    };
    if result.is_err() {
        tally.check(&format!("set-up of the {name}"), result);
    }
    eprintln!("xtask: the {name} took {} s", start.elapsed().as_secs());
}

impl Options {
    fn runner_args(&self) -> Vec<&str> {
        let words = self.filters.iter().chain(&self.runner_options);
        let mut args: Vec<_> = words.map(String::as_str).collect();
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
        let (output, status) = show("the unit tests", &mut test)?;
        tally.add_run("the unit tests", &output, status == 0);
    }
    Ok(())
}

fn end_to_end(options: &Options, tally: &mut Tally) -> Result<()> {
    build::stage()?;
    let build = [
        &["test", "--no-run", "--test", "e2e"],
        &build::HOST_PACKAGES[..],
    ];
    let tests = build::executables(&build.concat(), "test", &[])?.pop();
    let tests = tests.context("cargo built no end-to-end tests")?;

    // Only the modules that have a selected test need their packages and programs.
    let mut list = Command::new(&tests);
    let listed = list.arg("--list").args(options.runner_args()).read()?;
    let mut suites = Suite::end_to_end()?;
    suites.retain(|suite| {
        let prefix = format!("{}::", suite.name);
        listed.lines().any(|test| test.starts_with(&prefix))
    });
    if suites.is_empty() {
        return Ok(());
    }
    suites.push(Suite::at("tests"));
    suite::prepare(&suites, options.full)?;

    let source = format!("RUNXC_KERNEL_SOURCE={}", kernel::source_tree()?.display());
    let full = format!("RUNXC_FULL={}", options.full_flag());
    let start = ["env".into(), full.into(), source.into(), tests.into()];
    let mut pending: Vec<_> = listed
        .lines()
        .filter_map(|l| l.strip_suffix(": test"))
        .collect();
    let mut args = options.runner_args();
    let name = "the end-to-end tests";
    for attempts_left in (0..ATTEMPTS).rev() {
        let mut job = host::Job::default();
        job.command.extend_from_slice(&start);
        job.command.extend(args.iter().map(Into::into));
        let (output, status) = show(name, &mut host::command(&job)?)?;
        if status == 0 || attempts_left == 0 || !host::is_emulated()? {
            tally.add_run(name, &output, status == 0);
            break;
        }
        let passed = tally.add_passes(&output);
        pending.retain(|test| !passed.contains(test));
        if pending.is_empty() {
            break;
        }
        eprintln!(
            "xtask: the emulator may be at fault, so the tests that have not passed run again"
        );
        args = [&["--exact"], &pending[..]].concat();
        args.extend(options.full.then_some("--include-ignored"));
    }
    Ok(())
}

/// Runs a test program, showing its output as it comes. Returns that, and the exit status.
fn show(name: &str, command: &mut Command) -> Result<(String, u8)> {
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {name}"))?;
    let mut output = String::new();
    for line in BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        print!("{line}");
        output.push_str(&line);
    }
    Ok((output, exit_code(child.wait()?)))
}
