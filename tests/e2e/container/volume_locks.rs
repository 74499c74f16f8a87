//! Locks on a volume's files bind other containers, and the host.

use std::fs::{self, File};
use std::io::Write;

use runxc_tests::{Container, Runtime, on_both, scratch};

on_both!(a_lock_holds_until_its_container_is_killed);

fn a_lock_holds_until_its_container_is_killed(runtime: Runtime) {
    let volume = scratch();
    let file = File::create(volume.path().join("file")).unwrap();
    let [holder, waiter] = ["hold", "want"].map(|role| {
        let container = Container::busybox().runtime(runtime);
        container
            .bind(&volume, "/data", "rw")
            .program(&["volume_locks", role])
    });
    let mut holding = holder.spawn();
    holding.wait_for("locked");
    let mut waiting = waiter.spawn();
    waiting.wait_for("waiting");
    assert!(file.try_lock_shared().is_err());
    assert_eq!(waiting.stdout(), "waiting\n");

    holder.kill("KILL");
    waiting.wait_for("locked");
    assert!(file.try_lock_shared().is_err());
    waiting.wait().ok();
    file.try_lock().unwrap();
}

#[test]
fn a_lock_on_a_local_file_wakes_no_file_thread() {
    let volume = scratch();
    let file = File::create(volume.path().join("file")).unwrap();
    let container = Container::busybox()
        .bind(&volume, "/data", "rw")
        .program(&["volume_locks", "repeat"]);
    let mut running = container.spawn();
    let mut input = running.take_stdin();
    running.wait_for("ready");
    let before = sleeps_of_file_threads(&container);
    writeln!(input).unwrap();
    running.wait_for("locked");
    let sleeps = sleeps_of_file_threads(&container) - before;
    assert!(before > 0 && sleeps < 100, "{sleeps} for 4,000 calls");
    assert!(file.try_lock_shared().is_err());
    drop(input);
    running.wait().ok();
}

fn sleeps_of_file_threads(container: &Container) -> u64 {
    let monitor = container.helper("runxc:monitor").unwrap();
    let threads = fs::read_dir(format!("/proc/{monitor}/task")).unwrap();
    let sleeps = threads.filter_map(|thread| {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let count = field("voluntary_ctxt_switches:\t")?.parse::<u64>().unwrap();
        (field("Name:\t")? == "files").then_some(count)
    });
    sleeps.sum()
}
