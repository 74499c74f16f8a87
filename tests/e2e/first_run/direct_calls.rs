//! The container of `cargo xtask run`: its ring, and how its system calls reach Linux.

use std::process::Command;

use runxc_tests::{Run, Stats, checkout};

const CALLS: u64 = 1_000_000;

fn first_container(options: &[&str]) -> (String, Stats) {
    let mut script = Command::new("sh");
    script.arg("xtask/src/run.sh").args(options);
    let shown = script.current_dir(checkout()).run().ok();
    let stats = Stats::parse(&shown);
    (shown, stats)
}

#[test]
fn by_default_it_is_in_ring_0_and_nearly_all_calls_are_direct() {
    let (shown, stats) = first_container(&[]);
    assert!(shown.contains("at CPL 0."), "{shown}");
    assert!(stats.calls() >= CALLS, "{shown}");
    assert!(stats.percent_direct() > 99.0, "{shown}");
}

#[test]
fn without_abom_no_call_is_direct() {
    let (shown, stats) = first_container(&["--cpus=1", "--annotation=io.runxc.abom=off"]);
    assert!(shown.contains("at CPL 0."), "{shown}");
    assert!(stats.calls_trapped >= CALLS, "{shown}");
    assert_eq!((stats.calls_direct, stats.sites_patched), (0, 0), "{shown}");
}

#[test]
fn ring_3_can_be_asked_for() {
    let (shown, stats) = first_container(&["--cpus=1", "--annotation=io.runxc.mode=ring3"]);
    assert!(shown.contains("at CPL 3."), "{shown}");
    assert_eq!(stats.calls_direct, 0, "{shown}");
}
