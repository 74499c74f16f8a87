//! Shared storage on a real NFS server, which each side mounts for itself.

use runxc_tests::{
    Container, Counter, Hosts, Run, is_in_testbed, is_installed, json, missing, scratch, sh, skip,
};

const SERVE: &str = r#"modprobe nfsd; mkdir -p /var/lib/nfs/rpc_pipefs /run/nfs
    mount -t nfsd nfsd /proc/fs/nfsd
    mkdir "$1/export" "$1/0" "$1/1"; mount -t tmpfs export "$1/export"; cp -a "$2/." "$1/export"
    exportfs -o rw,sync,no_root_squash,no_subtree_check,fsid=0 "127.0.0.0/8:$1/export"
    rpc.mountd --no-nfs-version 3 --no-udp
    rpc.nfsd --no-nfs-version 3 --host 127.0.0.1 --grace-time 10 --lease-time 10
    for side in 0 1; do mount -t nfs -o vers=4.2,sync,nosharecache 127.0.0.1:/ "$1/$side"; done"#;

#[test]
#[ignore = "long"]
fn a_container_on_nfs_moves_there_and_back() {
    if !is_in_testbed() {
        skip!("it would start an NFS server on this machine");
    }
    if !is_installed("exportfs") {
        missing!("no NFS server is installed; see tests/e2e/migration/packages");
    }
    let (dir, (container, _)) = (
        scratch().keep(),
        Counter::in_container(Container::busybox(), "lock"),
    );
    // On NFS a flock and a record lock exclude each other, so it takes only one.
    let container = container
        .sh("exec 9>>/count; /programs/witness flock 9; exec /programs/witness count /count");
    sh(SERVE).arg(&dir).arg(container.rootfs.path()).run().ok();
    let mut hosts = Hosts::around(container);
    for (number, side) in hosts.sides.iter_mut().enumerate() {
        side.config["root"]["path"] = json!(dir.join(number.to_string()));
    }
    let mut output = hosts.sides[0].spawn();
    output.wait_for("ready");
    // The second finds the storage shared, and copies nothing.
    for (side, options) in [(1, &[][..]), (0, &["--copy-files"])] {
        let (_, _output) = hosts.move_to(side, options);
        Counter(dir.join("export/count")).assert_goes_on();
    }
}
