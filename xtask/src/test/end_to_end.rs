//! Runs the end-to-end tests on a KVM host.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::hosts::Host;
use super::repeats::{self, Repeat};
use super::tally::Tally;
use super::{Options, show};
use crate::command::Run;
use crate::suite::{self, Suite};
use crate::{build, host, kernel, paths};

/// How often a test may start, if the emulator keeps failing under it.
const ATTEMPTS: usize = 3;

pub fn run(options: &Options, tally: &mut Tally) -> Result<()> {
    build::stage()?;
    run_staged("the end-to-end tests", options, tally)
}

pub fn run_on_other_hosts(options: &Options, tally: &mut Tally) -> Result<()> {
    build::stage()?;
    for &host in <Host as clap::ValueEnum>::value_variants() {
        let there = Options {
            on: Some(host),
            full: options.full && host.runs_long_tests(),
            ..options.clone()
        };
        let name = format!("the tests on {}", host.name());
        eprintln!("xtask: {name}");
        if let Err(error) = run_staged(&name, &there, tally) {
            tally.check(&format!("set-up of {name}"), Err(error));
        }
    }
    Ok(())
}

/// The quick ones, on the products as they are released: optimised, and aborting on a panic.
pub fn run_on_release(options: &Options, tally: &mut Tally) -> Result<()> {
    build::stage()?;
    build::release(&paths::stage())?;
    let quick = Options {
        full: false,
        ..options.clone()
    };
    run_staged("the end-to-end tests of the release", &quick, tally)
}

fn run_staged(name: &str, options: &Options, tally: &mut Tally) -> Result<()> {
    let variables = options.on.map_or(Ok(Vec::new()), Host::prepare)?;
    let (tests, listed) = prepare(options)?;
    let mut pending: Vec<_> = listed.iter().map(String::as_str).collect();
    if pending.is_empty() {
        return Ok(());
    }
    let source = format!("RUNXC_KERNEL_SOURCE={}", kernel::source_tree()?.display());
    let full = format!("RUNXC_FULL={}", options.full_flag());
    let start = ["env".into(), full.into(), source.into(), tests.into()];
    let mut args = options.runner_args();
    for attempts_left in (0..ATTEMPTS).rev() {
        let mut job = host::Job::default();
        job.variables.clone_from(&variables);
        job.command.extend_from_slice(&start);
        job.command.extend(args.iter().map(Into::into));
        let shown = show(name, &mut host::command(&job)?)?;
        let repeats = match shown.status != 0 && attempts_left > 0 && host::is_emulated()? {
            true => repeats::due(&pending, &shown.stdout, &shown.stderr),
            false => Vec::new(),
        };
        if repeats.is_empty() {
            tally.add_run(name, &shown.stdout, shown.status == 0);
            break;
        }
        tally.add_settled(&shown.stdout, &repeats);
        pending = repeats.iter().map(|&Repeat { test, .. }| test).collect();
        eprintln!(
            "xtask: the emulator failed, so {} tests run again",
            pending.len()
        );
        args = [&["--exact"], &pending[..]].concat();
        args.extend(options.full.then_some("--include-ignored"));
    }
    Ok(())
}

/// Returns the test program, and the names of the selected tests.
fn prepare(options: &Options) -> Result<(PathBuf, Vec<String>)> {
    let build = [
        &["test", "--no-run", "--test", "e2e"],
        &build::HOST_PACKAGES[..],
    ];
    let tests = build::executables(&build.concat(), "test", &[])?.pop();
    let tests = tests.context("cargo built no end-to-end tests")?;
    let mut list = Command::new(&tests);
    let listed = list.arg("--list").args(options.runner_args()).read()?;
    let listed = listed.lines().filter_map(|l| l.strip_suffix(": test"));
    let listed: Vec<_> = listed.map(String::from).collect();

    // Only the modules that have a selected test need their packages and programs.
    let mut suites = Suite::end_to_end()?;
    suites.retain(|suite| {
        let prefix = format!("{}::", suite.name);
        listed.iter().any(|test| test.starts_with(&prefix))
    });
    suites.push(Suite::at("tests"));
    suite::prepare(&suites, options.full)?;
    Ok((tests, listed))
}
