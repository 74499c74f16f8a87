//! With `io.runxc.root=private`, writes to the root stay in the VM.

use std::fs;

use runxc_tests::{Container, Run, scratch};

fn private() -> Container {
    Container::busybox().annotation("io.runxc.root", "private")
}

#[test]
fn only_its_volumes_change_on_the_host() {
    let (volume, single) = (scratch(), scratch());
    let single = single.path().join("file");
    fs::write(&single, "").unwrap();
    let script = "file_semantics /root; echo new >/made; rm /bin/vi; mv /etc /moved
        echo kept >/data/deep/file; echo also >/single; cat /made";
    let container = private()
        .bind(&volume, "/data/deep", "rw")
        .bind(&single, "/single", "rw")
        .install("file_semantics")
        .sh(script);
    assert_eq!(container.run().ok().lines().last(), Some("new"));
    let exists = |path| container.rootfs.join(path).symlink_metadata().is_ok();
    assert_eq!(
        ["made", "moved", "bin/vi", "etc"].map(exists),
        [false, false, true, true]
    );
    assert_eq!(fs::read(volume.path().join("file")).unwrap(), b"kept\n");
    assert_eq!(fs::read(single).unwrap(), b"also\n");
}

#[test]
fn it_holds_no_more_than_its_size() {
    let container = private().annotation("io.runxc.root-size", "2m");
    let filled = container.sh("dd if=/dev/zero of=/file bs=64k").run();
    filled.fails_with("No space left on device");
    filled.fails_with("32+0 records out");
    let shared = Container::busybox().annotation("io.runxc.root-size", "2m");
    shared.run().fails_with("it needs io.runxc.root=private");
}

#[test]
fn a_snapshot_holds_its_changes_and_still_checks_its_programs() {
    let container = private().sh("echo kept >/made; echo ready; exec sleep 9999");
    let mut running = container.spawn();
    running.wait_for("ready");
    container.command(&["checkpoint"]).run().ok();
    container.command(&["restore", "--detach"]).run().ok();
    assert_eq!(container.exec("cat /made").ok(), "kept");

    container.command(&["delete", "--force"]).run().ok();
    let program = container.rootfs.join("bin/sleep").canonicalize().unwrap();
    let changed = [fs::read(&program).unwrap(), vec![1]].concat();
    fs::remove_file(&program).unwrap();
    fs::write(&program, changed).unwrap();
    let restore = container.command(&["restore", "--detach"]).run();
    restore.fails_with("has changed since the checkpoint");
}
