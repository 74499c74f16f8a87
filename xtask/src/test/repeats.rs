//! Which tests may run again in the testbed: only those that a known fault of the emulator has hit.

/// What a log shows of each, and its name. docs/development.md describes them.
const EMULATOR_FAULTS: [(&str, &str); 1] = [("Oops: int3", "QEMU ran stale code (Oops: int3)")];

#[derive(Debug, PartialEq)]
pub struct Repeat<'a> {
    pub test: &'a str,
    pub fault: &'static str,
}

fn fault_in(log: &str) -> Option<&'static str> {
    let found = EMULATOR_FAULTS.iter().find(|(sign, _)| log.contains(sign));
    found.map(|&(_, name)| name)
}

/// `output` is the test runner's. `testbed_log` has the testbed's last words, if it died.
pub fn due<'a>(tests: &[&'a str], output: &str, testbed_log: &str) -> Vec<Repeat<'a>> {
    let repeat = |&test: &&'a str| {
        let start = format!("test {test} ... ");
        let fault = match output.lines().find_map(|line| line.strip_prefix(&start)) {
            Some("FAILED") => {
                let (_, rest) = output.split_once(&format!("---- {test} stdout ----"))?;
                fault_in(rest.split("\n---- ").next()?)
            }
            None | Some("") if !output.contains("\ntest result: ") => fault_in(testbed_log),
            _ => None,
        };
        fault.map(|fault| Repeat { test, fault })
    };
    tests.iter().filter_map(repeat).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(output: &str, testbed_log: &str) -> Vec<&'static str> {
        let repeats = due(&["a", "b", "c"], output, testbed_log);
        repeats.iter().map(|repeat| repeat.test).collect()
    }

    #[test]
    fn a_failure_is_repeated_only_if_its_own_log_names_a_fault() {
        let output = "test a ... FAILED\ntest b ... FAILED\ntest c ... ok\n\n\
            ---- a stdout ----\nwrong\n---- b stdout ----\n  guest: Oops: int3: 0000\n\ntest result: FAILED.";
        assert_eq!(names(output, ""), ["b"]);
    }

    #[test]
    fn a_run_that_was_cut_short_goes_on_only_if_the_testbed_names_one() {
        let output = "test a ... FAILED\ntest b ... ok\n";
        assert_eq!(names(output, "Oops: int3: 0000"), ["c"]);
        assert_eq!(names(output, "Kernel panic"), [""; 0]);
    }
}
