//! A vCPU's own thread answers short requests for local files.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Run, Runtime, on_both, scratch, sh};

use super::busybox;

on_both!(
    an_owner_and_a_mode_that_follow_a_write_take_effect,
    files_of_any_size_are_read_rightly_from_their_middle,
    a_directory_that_is_removed_stays_for_whoever_is_in_it,
);

/// How many requests the port has answered during `work`. It first gets the longest rest that slow
/// requests can have earned it.
fn answered_by_port(container: Container, volume: &Path, setup: &str, work: &str) -> u32 {
    let script = format!(
        "count() {{ while read -r line; do
            case $line in *port=*) n=${{line##*port=}};; esac; done </proc/self/mountstats; }}
        cd /v; {setup}; sleep 2; count; before=$n; {work}; count; echo $((n - before))"
    );
    let count = container.bind(volume, "/v", "rw").sh(&script).run().ok();
    count.parse().unwrap()
}

#[test]
fn it_serves_a_volume_unless_that_is_synchronous() {
    let make_files = |container| {
        let (volume, work) = (scratch(), "for name in $names; do echo >$name; done");
        let count = answered_by_port(container, volume.path(), "names=$(seq 200)", work);
        assert_eq!(fs::read_dir(&volume).unwrap().count(), 200);
        count
    };
    // How many more depends on how slow the machine is.
    assert!(make_files(Container::busybox()) > 0);
    let container = Container::busybox().annotation("io.runxc.volume-writes", "sync");
    assert_eq!(make_files(container), 0);
}

#[test]
fn it_reads_a_small_file_at_once_and_no_large_one() {
    for (size, expected) in [(65_536, 1), (65_537, 0)] {
        let volume = scratch();
        let file = volume.path().join("file");
        fs::write(&file, "x".repeat(size - 1) + "\n").unwrap();
        // One that has been at rest keeps its lease.
        sh("touch -d 2020-01-01 $1").arg(file).run().ok();
        let work = "read -r line <&3; [ ${#line} -ge 65535 ]";
        let count = answered_by_port(Container::busybox(), volume.path(), "exec 3<file", work);
        assert_eq!(count, expected, "{size} bytes");
    }
}

fn files_of_any_size_are_read_rightly_from_their_middle(runtime: Runtime) {
    let volume = scratch();
    for size in [
        0, 1, 4095, 4096, 4097, 16_385, 65_535, 65_536, 65_537, 200_000,
    ] {
        let contents = Vec::from_iter((0..size).map(|place| (place % 251) as u8));
        fs::write(volume.path().join(size.to_string()), contents).unwrap();
    }
    let script =
        "cd $1; for size in *; do tail -c $((size / 2)) $size | md5sum; md5sum $size; done";
    let container = busybox(runtime).bind(&volume, "/v", "ro");
    let found = container.args(&["sh", "-c", script, "sh", "/v"]).run().ok();
    let sorted = |text: &str| BTreeSet::from_iter(text.lines().map(String::from));
    assert_eq!(
        sorted(&found),
        sorted(&sh(script).arg(volume.path()).run().ok())
    );
}

fn a_directory_that_is_removed_stays_for_whoever_is_in_it(runtime: Runtime) {
    let volume = scratch();
    let script = "cd /v; mkdir used unused; test ! -e unused/file
        (cd used; rmdir ../used ../unused; sleep 1; stat -c %F .; ls -A; ! touch file 2>&-)
        mkdir unused; echo again >unused/file; cat */*";
    let output = busybox(runtime).bind(&volume, "/v", "rw").sh(script).run();
    assert_eq!(output.ok(), "directory\nagain");
}

fn an_owner_and_a_mode_that_follow_a_write_take_effect(runtime: Runtime) {
    let volume = scratch();
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let container = container.capability("CAP_CHOWN").capability("CAP_FOWNER");
    let container = container.program(&["restamp", "/v/file"]);
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    let mut last = (0, 0);
    // Whether to write first, the owner and group, and the mode.
    for step in [
        (1, 0, 0o644),
        (1, 0, 0o644),
        (0, 0, 0o644),
        (1, 0, 0o600),
        (1, 7, 0o600),
        (1, 0, 0o4700),
        (1, 0, 0o700),
    ] {
        let (writes, owner, mode) = step;
        (program.ask(&format!("{writes} {owner} {mode:o}\n"), &["done"])).unwrap();
        let file = fs::metadata(volume.path().join("file")).unwrap();
        let found = (file.uid(), file.gid(), file.mode() & 0o7777);
        assert_eq!(found, (owner, owner, mode), "{step:?}");
        assert!((file.ctime(), file.ctime_nsec()) > last, "{step:?}");
        last = (file.ctime(), file.ctime_nsec());
        // The host's clock for files ticks every 10 ms at the slowest.
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
}
