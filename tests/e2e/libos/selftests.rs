//! The kernel's own selftests give the same result in ring 0 as in ring 3.

use std::collections::BTreeMap;
use std::time::Duration;

use runxc_tests::*;

use super::{both_cpus, with_tmpfs};

/// docs/compatibility.md gives the reasons to users.
const DIFFERENCES: [(&str, &str); 3] = [
    ("mov_ss_trap", "CLI does not fault in ring 0"),
    ("iopl", "OUT and CLI do not fault in ring 0"),
    ("ioperm", "OUT does not fault in ring 0"),
];

/// The kernel is built without shadow stacks, and Linux deadlocks in vmaccess's `attach`.
const FAIL_IN_EITHER_RING: [&str; 2] = ["test_shadow_stack", "vmaccess"];

/// In ring 3 too. Every other must pass there.
const FAIL_IN_THE_TESTBED: [&str; 1] = ["mov_ss_trap"];

fn listed() -> usize {
    let lines = include_str!("selftests.list").lines();
    let kinds = lines.filter_map(|line| line.split_whitespace().nth(1));
    let runs = |when: &&str| *when == "quick" || (*when == "full" && is_full());
    kinds.filter(runs).count()
}

/// A test's exit status, and its verdicts without the text that follows them.
#[derive(Debug, PartialEq)]
struct Outcome {
    status: i32,
    verdicts: BTreeMap<&'static str, usize>,
}

fn outcome(status: &str, output: &str) -> Outcome {
    let count = |mark| (mark, output.lines().filter(|l| l.starts_with(mark)).count());
    Outcome {
        status: status.parse().unwrap(),
        verdicts: ["ok ", "not ok ", "[OK]", "[FAIL]"].map(count).into(),
    }
}

/// Gives the container what tests of the kernel need: capabilities, and all of /proc.
fn privileged(container: Container) -> Container {
    let names = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER IPC_LOCK KILL MKNOD SETGID SETPCAP \
        SETUID SYSLOG SYS_ADMIN SYS_NICE SYS_PTRACE SYS_RAWIO SYS_RESOURCE CHECKPOINT_RESTORE";
    let add = |container: Container, name| container.capability(&format!("CAP_{name}"));
    names
        .split_whitespace()
        .fold(container, add)
        .set("/linux/maskedPaths", json!([]))
        .set("/linux/readonlyPaths", json!([]))
}

fn run(mode: Mode) -> BTreeMap<String, (Outcome, String)> {
    let container = privileged(with_tmpfs(Container::system()))
        .bind(prepared("libos").join("selftests"), "/selftests", "ro")
        .mode(mode)
        .cpus(2)
        .memory_mib(1024)
        .args(&["sh", "-c", include_str!("selftests.sh")]);
    let limit = Duration::from_secs(if is_full() { 3600 } else { 600 });
    let printed = container.spawn().wait_within(limit).ok();

    let (mut results, mut output) = (BTreeMap::new(), String::new());
    for line in printed.lines() {
        match line.strip_prefix("== ").and_then(|end| end.split_once(' ')) {
            Some((name, status)) => {
                let output = std::mem::take(&mut output);
                results.insert(name.to_owned(), (outcome(status, &output), output));
            }
            None => output += &format!("{line}\n"),
        }
    }
    results
}

#[test]
fn agree_with_ring_3() {
    let _turn = both_cpus();
    let control = run(Mode::Ring3);
    assert_eq!(control.len(), listed());
    let failing = control.iter().filter(|(_, (seen, _))| seen.status != 0);
    let excused = |name: &str| {
        FAIL_IN_EITHER_RING.contains(&name)
            || is_in_testbed() && FAIL_IN_THE_TESTBED.contains(&name)
    };
    let unexcused: Vec<_> = failing.filter(|(name, _)| !excused(name)).collect();
    assert!(unexcused.is_empty(), "in ring 3: {unexcused:#?}");

    let mut surprises = String::new();
    for mode in [Mode::Ring0, Mode::NoAbom, Mode::Eager] {
        let results = run(mode);
        for (name, (expected, _)) in &control {
            let (seen, output) = &results[name];
            let reason = DIFFERENCES.iter().find(|(listed, _)| listed == name);
            println!(
                "{name}: {expected:?} in ring 3; {mode:?} agrees: {}",
                seen == expected
            );
            // The emulator fails mov_ss_trap in ring 3 too.
            let must_differ = reason.is_some() && expected.status == 0;
            if (seen == expected && must_differ) || (seen != expected && reason.is_none()) {
                surprises += &format!("{name} ({reason:?}) in {mode:?}: {seen:?}\n{output}\n");
            }
        }
    }
    assert!(surprises.is_empty(), "{surprises}");
}
