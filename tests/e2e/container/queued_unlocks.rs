//! The unlocks of a file that only the container has opened are queued, and may be withdrawn.

use std::fs::{self, File};
use std::path::Path;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Run, Runtime, on_both, scratch};

use super::kvm_count;

on_both!(a_lock_is_free_once_the_container_has_said_so);

fn start(runtime: Runtime, volume: &Path) -> (Container, Connection) {
    let container = Container::busybox().runtime(runtime);
    let container = container.bind(volume, "/data", "rw");
    let container = container.program(&["queued_unlocks"]);
    let program = Connection::through(&mut container.command(&["run"])).unwrap();
    (container, program)
}

fn a_lock_is_free_once_the_container_has_said_so(runtime: Runtime) {
    let volume = scratch();
    let (_container, mut program) = start(runtime, volume.path());
    for number in 1..50 {
        let commands = format!("make {number}\nrepeat {number}\n");
        program.ask(&commands, &["", ""]).unwrap();
        let file = File::open(volume.path().join(number.to_string())).unwrap();
        file.try_lock().unwrap();
    }
}

#[test]
fn each_call_reaches_the_host_only_after_another_has_opened_the_file() {
    const CALLS: u32 = 4000;
    let volume = scratch();
    let (container, mut program) = start(Runtime::Runxc, volume.path());
    program.ask("make 0\n", &[""]).unwrap();
    let mut exits = || {
        let before = kvm_count(&container, "io_exits");
        let command = format!("repeat {}\n", CALLS / 4);
        program.ask(&command, &[""]).unwrap();
        kvm_count(&container, "io_exits") - before
    };
    let alone = exits();
    File::open(volume.path().join("0")).unwrap();
    let shared = exits();
    assert!(alone < CALLS / 2 && shared >= CALLS / 2, "{alone} {shared}");
}

#[test]
fn a_checkpoint_may_come_while_one_is_queued() {
    let volume = scratch();
    let script = "mkfifo /dev/in; queued_unlocks <>/dev/in >/dev/out &
        echo ready; exec sleep 9999";
    let container = Container::busybox().bind(&volume, "/data", "rw");
    let container = container.install("queued_unlocks").sh(script);
    let mut running = container.spawn();
    running.wait_for("ready");
    let lines = |count| format!("until [ $(wc -l </dev/out) = {count} ]; do sleep 0.1; done");
    for round in 1..=3 {
        let start = format!("echo make {round} until {round} >/dev/in");
        (container.exec(&format!("{start}; {}", lines(2 * round - 1)))).ok();
        container.command(&["checkpoint"]).run().ok();
        container.command(&["restore", "--detach"]).run().ok();
        (container.exec(&format!(": >/dev/{round}; {}", lines(2 * round)))).ok();
        assert_eq!(locks_on_host(&container), ["FLOCK WRITE 0 EOF"]);
    }
}

/// Unlike a test of the locks, this does not open the file.
fn locks_on_host(container: &Container) -> Vec<String> {
    let monitor = container.helper("runxc:monitor").unwrap();
    let all = fs::read_dir(format!("/proc/{monitor}/fdinfo")).unwrap();
    let all = String::from_iter(all.filter_map(|it| fs::read_to_string(it.ok()?.path()).ok()));
    describe(all.lines().filter_map(|line| line.strip_prefix("lock:")))
}

/// From lines as in /proc/locks. The host has all record locks as those of open files.
fn describe<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut locks = Vec::from_iter(lines.map(|line| {
        let words = Vec::from_iter(line.split_whitespace());
        let [_, class, _, kind, _, _, start, end] = words[..] else {
            panic!("{line}");
        };
        format!("{} {kind} {start} {end}", class.replace("POSIX", "OFDLCK"))
    }));
    locks.sort();
    locks
}

#[test]
fn the_host_has_the_guests_locks_whenever_it_hears_from_it() {
    let volume = scratch();
    let (container, mut program) = start(Runtime::Runxc, volume.path());
    let mut seen = 0;
    for seed in 0..600 {
        if seed % 2 == 0 {
            program.ask(&format!("make {seed}\n"), &[""]).unwrap();
        }
        program.send(&format!("shuffle {seed}\n")).unwrap();
        let in_guest = describe(program.line().unwrap().split_terminator(';'));
        assert_eq!(locks_on_host(&container), in_guest, "seed {seed}");
        seen += in_guest.len();
    }
    assert!(seen > 600, "{seen}");
}
