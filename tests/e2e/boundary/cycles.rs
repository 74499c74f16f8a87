//! Many containers at once lose no output, and leave nothing.

use std::{fs, thread};

use runxc_tests::{Container, Network};

use super::interrupted::assert_gone;

const LINES: u32 = 5000;

fn cycle(at_once: usize, each: usize) {
    let expected: String = (1..=LINES).map(|line| format!("{line}\n")).collect();
    let worker = || {
        let network = Network::create();
        let script = format!("seq {LINES}; seq {LINES} >&2; exit 7");
        let container = Container::busybox().memory_mib(32).sh(&script);
        let container = container.namespace("network", network.server_namespace());
        for round in 1..=each {
            let output = container.run();
            output.exits_with(7);
            assert!(
                output.stdout == expected && output.stderr == expected,
                "{output}"
            );
            assert_gone(&container, &network);
            println!("{}: round {round} of {each} was clean", container.id);
        }
        let root = container.rootfs.path().to_str().unwrap();
        for process in fs::read_dir("/proc").unwrap().flatten() {
            let mounts = fs::read_to_string(process.path().join("mountinfo")).unwrap_or_default();
            assert!(
                !mounts.contains(root),
                "{} has {root} mounted",
                process.path().display()
            );
            for descriptor in fs::read_dir(process.path().join("fd"))
                .into_iter()
                .flatten()
                .flatten()
            {
                let target = fs::read_link(descriptor.path()).unwrap_or_default();
                assert!(
                    !target.starts_with(root) && !target.starts_with(container.bundle()),
                    "{target:?} is open"
                );
            }
        }
    };
    thread::scope(|scope| (0..at_once).for_each(|_| drop(scope.spawn(worker))));
}

#[test]
fn a_few() {
    cycle(2, 2);
}

#[test]
#[ignore = "long"]
fn two_hundred_with_eight_at_a_time() {
    cycle(8, 25);
}
