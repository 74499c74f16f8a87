//! The mounts of the spec, and what it hides or protects.

use std::fs;
use std::os::unix::fs::symlink;

use runxc_tests::{Runtime, json, on_both, scratch};

use super::busybox;

on_both!(mounts_are_made_in_order_with_their_options);

fn mounts_are_made_in_order_with_their_options(runtime: Runtime) {
    let host = scratch();
    fs::create_dir(host.path().join("dir")).unwrap();
    fs::write(host.path().join("file"), "from the host\n").unwrap();
    let tmpfs = |at, options| json!({"type": "tmpfs", "source": "tmpfs", "destination": at, "options": options});
    let container = busybox(runtime)
        .set("/root/readonly", true)
        .push("/mounts", tmpfs("/run", json!(["tmpcopyup", "noexec"])))
        .bind(host.path().join("file"), "/etc/linked", "ro")
        .bind(host.path().join("dir"), "/data", "rw")
        .push("/mounts", tmpfs("/data/small", json!(["size=64k"])))
        .push("/linux/maskedPaths", "/etc/group")
        .push("/linux/maskedPaths", "/home")
        .sh(r#"refused() { ! "$@" 2>/dev/null; }
            cut -d ' ' -f 5 /proc/self/mountinfo | grep -v ^/sys/fs/cgroup/ | head -n 12 | xargs
            stat -c '%a %n' /data/small /dev/shm /dev/null | xargs
            cat /run/old/pid /etc/linked /etc/group; ls /home
            refused touch /new
            refused touch /etc/linked
            refused touch /sys/new
            refused sh -c 'echo 1 >/proc/sys/kernel/shmmni'
            refused dd if=/dev/zero of=/data/small/big bs=65k count=1
            cp /bin/busybox /run/true; refused /run/true
            echo new >/run/old/pid; echo kept >/data/file"#);
    container.rootfs.write("/run/old/pid", "from the image\n");
    container.rootfs.write("/home/secret", "");
    symlink("/var/target", container.rootfs.join("/etc/linked")).unwrap();

    let expected = "/ /proc /dev /dev/pts /dev/shm /dev/mqueue /sys /sys/fs/cgroup \
        /run /var/target /data /data/small\n\
        1777 /data/small 1777 /dev/shm 666 /dev/null\nfrom the image\nfrom the host";
    assert_eq!(container.run().ok(), expected);
    let read = |path| fs::read_to_string(path).unwrap();
    assert_eq!(
        read(container.rootfs.join("/run/old/pid")),
        "from the image\n"
    );
    assert_eq!(read(host.path().join("dir/file")), "kept\n");
}
