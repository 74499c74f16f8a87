//! A local volume that is frozen, as for a backup.

use std::fs;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Counter, HeldThread, LoopMount, Run, sh, thread_of, wait_until};

/// It thaws when dropped, so that a failed test can clean up.
struct Freeze<'a>(&'a LoopMount);

impl<'a> Freeze<'a> {
    fn begin(disk: &'a LoopMount) -> Self {
        sh(r#"fsfreeze --freeze "$1""#).arg(disk.path()).run().ok();
        Self(disk)
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        let _ = sh(r#"fsfreeze --unfreeze "$1""#).arg(self.0.path()).run();
    }
}

fn has_waiting_thread(monitor: u32) -> bool {
    let script = "grep -q 'percpu_rwsem_wait' /proc/$1/task/*/wchan && echo yes || :";
    sh(script).arg(monitor.to_string()).run().ok() == "yes"
}

/// The shell has nothing else to do, so its request goes to the port.
#[test]
fn the_container_goes_on_after_the_thaw() {
    let disk = LoopMount::ext4();
    let container = Container::busybox()
        .bind(disk.path(), "/v", "rw")
        .args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    shell
        .ask("cd /v; echo >first; sleep 2; echo $?\n", &["0"])
        .unwrap();
    let monitor = container.helper("runxc:monitor").unwrap();
    let freeze = Freeze::begin(&disk);
    shell.send("echo kept >file; echo $?\n").unwrap();
    wait_until("the monitor to wait", || has_waiting_thread(monitor));
    drop(freeze);
    assert_eq!(shell.line().unwrap(), "0");
    assert_eq!(fs::read(disk.path().join("file")).unwrap(), b"kept\n");
}

#[test]
fn a_synchronous_one_holds_up_only_its_users() {
    let disk = LoopMount::ext4();
    let container = Container::busybox().annotation("io.runxc.volume-writes", "sync");
    let container = container.bind(disk.path(), "/v", "rw");
    let (container, counter) = Counter::in_container(container, "count");
    let mut running = container.spawn();
    running.wait_for("ready");
    let monitor = container.helper("runxc:monitor").unwrap();
    let freeze = Freeze::begin(&disk);
    let mut maker = container.command(&["exec"]).args(["mkdir", "/v/d"]).start();
    wait_until("the monitor to wait", || has_waiting_thread(monitor));
    counter.assert_goes_on();
    drop(freeze);
    maker.wait().ok();
    assert!(disk.path().join("d").is_dir());
}

/// The vCPU stands still as it does under a frozen volume, for longer than the command waits.
fn fails_and_has_no_late_effect(verb: &str, operands: &[&str]) {
    let (container, counter) = Counter::in_container(Container::busybox(), "count");
    let mut running = container.spawn();
    running.wait_for("ready");
    let monitor = container.helper("runxc:monitor").unwrap();
    let vcpu = HeldThread::new(thread_of(monitor, "vcpu0"));
    (container.command(&[verb]).args(operands).run()).fails_with("the guest did not answer");
    drop(vcpu);
    // By its answer the guest has dealt with the earlier request.
    container.command(&["events", "--stats"]).run().ok();
    counter.assert_goes_on();
    assert_eq!(container.exec("echo runs").ok(), "runs");
    assert_eq!(container.status(), "running");
}

#[test]
fn a_signal_that_is_not_answered_in_time() {
    fails_and_has_no_late_effect("kill", &["STOP"]);
}

#[test]
#[ignore = "long"]
fn a_pause_that_is_not_answered_in_time() {
    fails_and_has_no_late_effect("pause", &[]);
}

#[test]
#[ignore = "long"]
fn a_checkpoint_that_is_not_answered_in_time() {
    fails_and_has_no_late_effect("checkpoint", &[]);
}
