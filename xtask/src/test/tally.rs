//! Counts results, from xtask's own checks and from the output of Rust's test runner.

use std::{fmt, iter};

use anyhow::Result;

use super::repeats::Repeat;

const CAUSE_LINES: usize = 8;

#[derive(Default)]
pub struct Tally {
    passed: usize,
    failed: Vec<String>,
    skipped: Vec<String>,
    /// Each with the fault of the emulator that it was repeated for.
    repeated: Vec<String>,
}

impl Tally {
    /// Counts one check.
    pub fn check(&mut self, name: &str, result: Result<()>) {
        match result {
            Ok(()) => {
                println!("check {name} ... ok");
                self.passed += 1;
            }
            Err(error) => {
                println!("check {name} ... FAILED: {error:#}");
                self.failed.push(name.to_owned());
            }
        }
    }

    pub fn skip(&mut self, name: &str, reason: &str) {
        self.skipped.push(format!("{name}: {reason}"));
    }

    /// Counts the tests in the output of a run, which may span several test programs.
    pub fn add_run(&mut self, name: &str, output: &str, succeeded: bool) {
        let failures_before = self.failed.len();
        let (mut passed, mut ended_early) = (0, 0);
        let mut listed = Vec::new();
        for line in output.lines() {
            if let Some(summary) = line.strip_prefix("test result: ") {
                passed += count(summary, " passed");
                // The names of the failed tests are the last indented lines before the summary.
                let first = listed.len().saturating_sub(count(summary, " failed"));
                let failed = listed.drain(..).skip(first);
                self.failed
                    .extend(failed.map(|test| with_cause(test, output)));
            } else if let Some(test) = line.strip_prefix("    ") {
                listed.push(test);
            } else if let Some(test) = line.strip_prefix("skipped ") {
                // The runner takes a test that gave up for one that passed.
                ended_early += 1;
                self.skipped.push(test.to_owned());
            } else if let Some((test, reason)) = ignored(line) {
                self.skip(test, reason);
            }
        }
        self.passed += passed.saturating_sub(ended_early);
        if !succeeded && self.failed.len() == failures_before {
            self.failed.push(format!("{name} did not run to the end"));
        }
    }

    /// Counts the tests of a run that will not be repeated. The run may lack its summary.
    pub fn add_settled(&mut self, output: &str, repeats: &[Repeat]) {
        for Repeat { test, fault } in repeats {
            self.repeated.push(format!("{test}: {fault}"));
        }
        for line in output.lines() {
            match line
                .strip_prefix("test ")
                .and_then(|rest| rest.split_once(" ... "))
            {
                Some((test, _)) if repeats.iter().any(|repeat| repeat.test == test) => {}
                Some((test, "FAILED")) => self.failed.push(with_cause(test, output)),
                Some((test, "ok")) => {
                    let notice = format!("skipped {test}: ");
                    match output.lines().find_map(|line| line.strip_prefix(&notice)) {
                        Some(reason) => self.skip(test, reason),
                        None => self.passed += 1,
                    }
                }
                _ => ignored(line)
                    .into_iter()
                    .for_each(|(test, why)| self.skip(test, why)),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.passed == 0 && self.failed.is_empty() && self.skipped.is_empty()
    }

    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }
}

/// Whoever has only the end of a long log still learns where and why the test panicked.
fn with_cause(test: &str, output: &str) -> String {
    let heading = format!("---- {test} stdout ----");
    let section = output.lines().skip_while(|line| *line != heading).skip(1);
    let cause = section
        .take_while(|line| !line.starts_with("---- "))
        .skip_while(|line| !line.contains(" panicked at "))
        .take_while(|line| !line.is_empty() && *line != "stack backtrace:");
    let lines = iter::once(test).chain(cause.take(CAUSE_LINES));
    Vec::from_iter(lines).join("\n    ")
}

/// The number before `label` in a summary such as `ok. 3 passed; 0 failed; ...`.
fn count(summary: &str, label: &str) -> usize {
    let number = |(before, _): (&str, _)| before.rsplit(' ').next()?.parse().ok();
    summary.split_once(label).and_then(number).unwrap_or(0)
}

fn ignored(line: &str) -> Option<(&str, &str)> {
    let (test, reason) = line.strip_prefix("test ")?.split_once(" ... ignored")?;
    Some(match reason.trim_start_matches(", ") {
        "" | "long" => (test, "long; --full runs it"),
        reason => (test, reason),
    })
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for test in &self.skipped {
            writeln!(f, "skipped: {test}")?;
        }
        for test in &self.repeated {
            writeln!(f, "repeated: {test}")?;
        }
        writeln!(
            f,
            "{} repeated for a fault of the emulator",
            self.repeated.len()
        )?;
        for test in &self.failed {
            writeln!(f, "FAILED: {test}")?;
        }
        let (passed, failed, skipped) = (self.passed, self.failed.len(), self.skipped.len());
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_are_not_passes_and_failures_are_named() {
        let output = "running 4 tests\ntest a ... ok\ntest b ... ignored, long\n\n\
            skipped c: no Docker\ntest c ... ok\ntest d ... FAILED\n\nfailures:\n\n\
            ---- d stdout ----\n\nthread 'd' panicked at d.rs:1:\nwhy\n\
            stack backtrace:\n    a frame\n\nfailures:\n    d\n\n\
            test result: FAILED. 2 passed; 1 failed; 1 ignored; 0 measured\n";
        let mut tally = Tally::default();
        tally.add_run("unit tests", output, false);
        assert_eq!(
            tally.to_string(),
            "skipped: b: long; --full runs it\nskipped: c: no Docker\n\
             0 repeated for a fault of the emulator\n\
             FAILED: d\n    thread 'd' panicked at d.rs:1:\n    why\n\
             1 passed, 1 failed, 2 skipped"
        );
    }

    #[test]
    fn a_run_to_be_continued_counts_only_what_is_settled() {
        let output = "test a ... ok\ntest b ... FAILED\nskipped c: why\ntest c ... ok\ntest d ... ";
        let mut tally = Tally::default();
        let (test, fault) = ("d", "a fault");
        tally.add_settled(output, &[Repeat { test, fault }]);
        assert_eq!(
            tally.to_string(),
            "skipped: c: why\nrepeated: d: a fault\n1 repeated for a fault of the emulator\n\
             FAILED: b\n1 passed, 1 failed, 1 skipped"
        );
    }

    #[test]
    fn a_run_that_dies_is_a_failure() {
        let mut tally = Tally::default();
        tally.add_run("unit tests", "running 2 tests\ntest a ... ok\n", false);
        assert!(tally.has_failures());
    }
}
