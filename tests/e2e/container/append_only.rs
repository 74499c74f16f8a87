//! A log that the host has made append-only or immutable, with `chattr`.

use std::fs;
use std::io::Write;

use runxc_tests::{Container, LoopMount, Run, Runtime, on_both, sh};

use super::busybox;

on_both!(
    it_can_be_appended_to_and_locked_but_not_overwritten,
    the_flag_may_come_and_go_while_the_file_is_open,
    an_immutable_one_refuses_every_change,
);

fn disk_with_log() -> LoopMount {
    let disk = LoopMount::ext4();
    fs::write(disk.path().join("log"), "old\n").unwrap();
    disk
}

fn chattr(disk: &LoopMount, change: &str) {
    let mut command = sh(r#"chattr "$1" log"#);
    command.arg(change).current_dir(disk.path()).run().ok();
}

fn log(disk: &LoopMount) -> String {
    fs::read_to_string(disk.path().join("log")).unwrap()
}

fn it_can_be_appended_to_and_locked_but_not_overwritten(runtime: Runtime) {
    let disk = disk_with_log();
    chattr(&disk, "+a");
    let script = r#"
import fcntl, os

def refused(change):
    try:
        change()
    except PermissionError:
        return True

assert refused(lambda: os.open("/v/log", os.O_WRONLY))
log = os.open("/v/log", os.O_RDWR | os.O_APPEND)
fcntl.lockf(log, fcntl.LOCK_EX)
fcntl.flock(log, fcntl.LOCK_EX)
os.write(log, b"new\n")
assert refused(lambda: os.write(os.open("/v/log", os.O_WRONLY), b"bad"))
assert refused(lambda: os.ftruncate(log, 0))
assert refused(lambda: os.unlink("/v/log"))
assert os.pread(log, 99, 0) == b"old\nnew\n"
"#;
    let container = Container::system().runtime(runtime);
    let container = container.bind(disk.path(), "/v", "rw");
    container.args(&["python3", "-c", script]).run().ok();
    assert_eq!(log(&disk), "old\nnew\n");
}

fn the_flag_may_come_and_go_while_the_file_is_open(runtime: Runtime) {
    let disk = disk_with_log();
    let container = busybox(runtime).bind(disk.path(), "/v", "rw").sh(
        "set -e; exec 3>>/v/log; echo 1 >&3; echo first; read _; echo 2 >&3; echo second; read _
        echo NEW 1<>/v/log; echo 3 >&3",
    );
    let mut running = container.spawn();
    let mut input = running.take_stdin();
    for (step, change) in [("first", "+a"), ("second", "-a")] {
        running.wait_for(step);
        chattr(&disk, change);
        writeln!(input).unwrap();
    }
    running.wait().ok();
    assert_eq!(log(&disk), "NEW\n1\n2\n3\n");
}

fn an_immutable_one_refuses_every_change(runtime: Runtime) {
    let disk = disk_with_log();
    chattr(&disk, "+i");
    let script =
        "cd /v; for change in 'echo new >>log' ': >log' 'chmod 0 log' 'mv log new' 'rm -f log'
        do sh -c \"$change\" 2>&1 | grep -c 'not permitted'; done; cat log";
    let container = busybox(runtime).bind(disk.path(), "/v", "rw").sh(script);
    assert_eq!(container.run().ok(), "1\n1\n1\n1\n1\nold");
    assert_eq!(log(&disk), "old\n");
}

#[test]
fn it_is_opened_again_at_a_restore() {
    let disk = disk_with_log();
    chattr(&disk, "+a");
    let container = Container::busybox().bind(disk.path(), "/v", "rw");
    let container = container.sh("exec 3>>/v/log; echo 1 >&3; echo ready; read _; echo 2 >&3");
    let mut running = container.spawn();
    let _input = running.take_stdin();
    running.wait_for("ready");
    container.command(&["checkpoint"]).run().ok();
    container.command(&["restore"]).run_with_input("\n").ok();
    assert_eq!(log(&disk), "old\n1\n2\n");
}
