//! The host's block devices.

use std::fs;

use runxc_tests::{Container, Run, json, scratch, sh, skip};
use tempfile::TempDir;

use super::{PODMAN, with_programs};

/// A loop device of 16 MiB, which is gone when this is dropped.
struct Disk {
    node: String,
    dir: TempDir,
}

impl Disk {
    fn create() -> Self {
        let dir = scratch();
        let mut attach = sh("truncate --size=16M image; losetup --find --show image");
        let node = attach.current_dir(&dir).run().ok();
        Self { node, dir }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = sh("losetup --detach $1").arg(&self.node).run();
    }
}

#[test]
fn a_disk_is_formatted_and_written_and_a_read_only_one_cannot_be() {
    if !runxc_tests::is_in_testbed() {
        skip!("it makes loop devices, so it runs only in the testbed");
    }
    let disks = [Disk::create(), Disk::create()];
    sh("printf old >$1").arg(&disks[1].node).run().ok();
    let flags = [
        &format!("--device={}:/dev/data", disks[0].node),
        &format!("--device={}:/dev/archive:r", disks[1].node),
        "--cap-add=SYS_ADMIN",
    ];
    // It ends with the file system mounted.
    let script = "blockdev --getsize64 /dev/data; blockdev --setrw /dev/archive
        if echo new | dd of=/dev/archive conv=fsync; then exit 1; fi; head -c 3 /dev/archive
        mkfs.ext4 -q /dev/data; mkdir /disk; mount /dev/data /disk; seq 200000 >/disk/file";
    assert_eq!(
        PODMAN.run(&with_programs(&flags, script)).ok(),
        "16777216\nold"
    );
    let mut check = sh("e2fsck -fn image >&2; debugfs -R 'cat /file' image | wc -l");
    assert_eq!(check.current_dir(&disks[0].dir).run().ok(), "200000");
    assert!(
        fs::read(disks[1].dir.path().join("image"))
            .unwrap()
            .starts_with(b"old")
    );
}

#[test]
fn a_container_with_a_disk_is_not_saved_and_runs_on() {
    if !runxc_tests::is_in_testbed() {
        skip!("it makes loop devices, so it runs only in the testbed");
    }
    let (disk, snapshot) = (Disk::create(), scratch());
    let container = Container::busybox().bind(&disk.node, "/dev/data", "rw");
    let container = container.sh("echo up; exec sleep 1d");
    let mut running = container.spawn();
    running.wait_for("up");
    let place = format!("--image-path={}/image", snapshot.path().display());
    let refused = container.command(&["checkpoint", &place]).run();
    refused.fails_with("has a block device cannot be saved");
    assert_eq!(container.exec("wc -c </dev/data").ok(), "16777216");

    let missing = json!({"path": "/dev/data", "type": "b", "major": 4000, "minor": 1});
    let container = Container::busybox().set("/linux/devices", json!([missing]));
    container.run().fails_with("does not allow reading it");
    let container = container.push("/linux/resources/devices", json!({"allow": true}));
    container
        .run()
        .fails_with("cannot use the block device 4000:1 for /dev/data");
}
