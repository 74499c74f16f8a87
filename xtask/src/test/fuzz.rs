//! Runs each fuzz target under libFuzzer, with this project's crates instrumented for coverage.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::tally::Tally;
use crate::command::{Run, cargo};
use crate::packages::{self, Need};
use crate::{build, files, paths};

pub const NEEDS: &[Need] = &[("g++", "g++")];
const CORPUS: &str = "RUNXC_FUZZ_CORPUS";
/// The test programs that have fuzz targets.
const TARGETS: &str = "--lib --bin runxc-fn --test fuzz --test abom";

pub fn run(filters: &[String], tally: &mut Tally) -> Result<()> {
    packages::require(&[NEEDS, build::NEEDS].concat())?;
    let mut build = cargo();
    build.args(["test", "--no-run", "--features", "runxc-fuzz/guided"]);
    build.args(build::HOST_PACKAGES).args(TARGETS.split(' '));
    // Unlike RUSTFLAGS, this leaves other people's crates as they have been compiled already.
    let wrapper = paths::checkout().join("xtask/src/test/instrument.sh");
    build.env("RUSTC_WORKSPACE_WRAPPER", wrapper);
    build.env("RUNXC_INSTRUMENT", "1");
    for program in build::test_programs(&mut build)? {
        // One that has no target is linked without libFuzzer, and cannot even start.
        let bytes = std::fs::read(&program)?;
        if !bytes
            .windows(CORPUS.len())
            .any(|word| word == CORPUS.as_bytes())
        {
            continue;
        }
        let listed = Command::new(&program).args(["--list", "fuzz_"]).read()?;
        let names = listed
            .lines()
            .filter_map(|line| line.strip_suffix(": test"));
        let is_chosen =
            |name: &&str| filters.is_empty() || filters.iter().any(|f| name.contains(f));
        for name in names.filter(is_chosen) {
            let short = name.rsplit("::").next().unwrap_or(name);
            tally.check(short, fuzz(&program, name, short));
        }
    }
    Ok(())
}

fn fuzz(program: &Path, name: &str, short: &str) -> Result<()> {
    let corpus = paths::target("fuzz").join(short);
    // A short run starts from nothing, so that earlier runs do not steer it. A long one builds on them.
    if std::env::var_os("RUNXC_FUZZ_SECONDS").is_none() {
        files::remove_dir(&corpus)?;
    }
    files::create_dir(&corpus)?;
    let mut target = Command::new(program);
    target.args(["--exact", name, "--nocapture"]);
    let output = target.env(CORPUS, &corpus).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}\n{log}", output.status);
    let summary = log.lines().find(|line| line.contains("DONE"));
    let summary = summary.unwrap_or_default().split_whitespace();
    println!("{short}: {}", summary.take(8).collect::<Vec<_>>().join(" "));
    let kept = files::list(&corpus)?.len();
    ensure!(kept > 1, "coverage did not guide it\n{log}");
    Ok(())
}
