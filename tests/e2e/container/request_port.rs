//! A vCPU's own thread answers short requests for local files.

use std::fs;
use std::os::unix::fs::MetadataExt;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Runtime, on_both, scratch};

use super::busybox;

on_both!(an_owner_and_a_mode_that_follow_a_write_take_effect);

/// How many requests the port has answered for 200 new files. It first gets the longest rest that
/// slow requests at the start can have earned it.
fn answered_by_port(container: Container) -> u32 {
    let volume = scratch();
    let script = "count() { while read -r line; do
            case $line in *port=*) n=${line##*port=};; esac; done </proc/self/mountstats; }
        names=$(seq 200); cd /v; sleep 2; count; before=$n
        for name in $names; do echo >$name; done; count; echo $((n - before))";
    let count = container.bind(&volume, "/v", "rw").sh(script).run().ok();
    assert_eq!(fs::read_dir(&volume).unwrap().count(), 200);
    count.parse().unwrap()
}

#[test]
fn it_serves_a_volume_unless_that_is_synchronous() {
    // How many more depends on how slow the machine is.
    assert!(answered_by_port(Container::busybox()) > 0);
    let container = Container::busybox().annotation("io.runxc.volume-writes", "sync");
    assert_eq!(answered_by_port(container), 0);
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
