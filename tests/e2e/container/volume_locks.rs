//! Locks on a volume's files bind other containers, and the host.

use std::fs::File;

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
