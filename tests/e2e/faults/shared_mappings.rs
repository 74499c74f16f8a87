//! What a process has stored through a shared mapping is on the host, however runxc ends it.

use std::fs;
use std::path::PathBuf;

use runxc_tests::{Container, Hosts, Run, Runtime, json, on_both, signal};
use rustix::process::Signal;

on_both!(after_a_kill_or_a_forced_delete);

/// One page stays dirty in the guest for half a minute. Many take long to write.
const SIZES: [usize; 2] = [4096, 8 << 20];

fn storing(size: usize) -> (Container, PathBuf) {
    let container = Container::busybox().program(&["witness", "store", "/mapped"]);
    container.rootfs.write("mapped", vec![0; size]);
    let path = container.rootfs.join("mapped");
    (container, path)
}

#[track_caller]
fn assert_stored(path: &PathBuf, how: &str) {
    let bytes = fs::read(path).unwrap();
    let lost = bytes.iter().filter(|&&byte| byte != b's').count();
    assert!(lost == 0 && !bytes.is_empty(), "{how} lost {lost} bytes");
}

fn after_a_kill_or_a_forced_delete(runtime: Runtime) {
    let [small, large] = SIZES;
    for (size, is_paused, verb) in [
        (small, false, "delete"),
        (large, true, "delete"),
        (large, false, "kill"),
    ] {
        let (container, path) = storing(size);
        let container = container.runtime(runtime);
        let mut running = container.spawn();
        running.wait_for("ready");
        if is_paused {
            container.command(&["pause"]).run().ok();
        }
        let ended = match verb {
            "kill" => container.command(&["kill"]).arg("KILL").run(),
            _ => container.command(&["delete", "--force"]).run(),
        };
        assert_eq!((ended.ok(), &*ended.stderr), (String::new(), ""));
        running.wait().exits_with(137);
        assert_stored(&path, verb);
    }
}

#[test]
fn after_a_checkpoint() {
    let (container, path) = storing(SIZES[0]);
    let mut running = container.spawn();
    running.wait_for("ready");
    container.command(&["checkpoint"]).run().ok();
    assert_stored(&path, "checkpoint");
    let ended = running.wait();
    assert_eq!((ended.status, &*ended.stderr), (137, ""));
}

#[test]
fn after_a_migration() {
    let (container, path) = storing(SIZES[0]);
    // On a slow machine, the guest's periodic writeback would come first.
    let script = "echo 360000 >/proc/sys/vm/dirty_writeback_centisecs; exec witness store /mapped";
    let container = container.set("/linux/readonlyPaths", json!([]));
    let hosts = Hosts::around(container.sh(script));
    let mut running = hosts.sides[0].spawn();
    running.wait_for("ready");
    hosts.move_to(1, &["--stop-and-copy"]);
    assert_stored(&path, "migration");
    assert_eq!(running.wait().stderr, "");
}

#[test]
fn a_vm_that_does_not_answer_is_ended_with_a_warning() {
    let (container, _) = storing(SIZES[0]);
    let mut running = container.spawn();
    running.wait_for("ready");
    signal(container.helper("runxc:monitor").unwrap(), Signal::STOP);
    let deleted = container.command(&["delete", "--force"]).run();
    deleted.ok();
    assert!(deleted.stderr.contains("may be lost"), "{deleted}");
    running.wait().exits_with(137);
    assert_eq!(container.helper("runxc:monitor"), None);
}
