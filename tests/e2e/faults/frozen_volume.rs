//! A local volume that is frozen, as for a backup.

use std::fs;

use runxc_tests::{Container, Counter, Ext4, Run, sh, wait_until};

/// It thaws when dropped, so that a failed test can clean up.
struct Freeze<'a>(&'a Ext4);

impl<'a> Freeze<'a> {
    fn begin(disk: &'a Ext4) -> Self {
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

fn make_names_while_frozen(container: Container, meanwhile: impl FnOnce(&Counter)) {
    let disk = Ext4::mount();
    let container = container.bind(disk.path(), "/v", "rw");
    let (container, counter) = Counter::in_container(container, "count");
    let mut running = container.spawn();
    running.wait_for("ready");
    let monitor = container.helper("runxc:monitor").unwrap();
    let freeze = Freeze::begin(&disk);
    let mut maker = container.command(&["exec"]);
    let mut maker = maker
        .args(["sh", "-c", "mkdir /v/d && echo kept >/v/d/f"])
        .start();
    wait_until("the monitor to wait", || has_waiting_thread(monitor));
    meanwhile(&counter);
    drop(freeze);
    maker.wait().ok();
    assert_eq!(fs::read(disk.path().join("d/f")).unwrap(), b"kept\n");
    counter.assert_goes_on();
}

#[test]
fn the_container_goes_on_after_the_thaw() {
    make_names_while_frozen(Container::busybox(), |_| ());
}

#[test]
fn a_synchronous_one_holds_up_only_its_users() {
    let container = Container::busybox().annotation("io.runxc.volume-writes", "sync");
    make_names_while_frozen(container, Counter::assert_goes_on);
}
