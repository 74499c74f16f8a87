//! The guest kernel's own devices, file systems and settings.

use runxc_tests::{Container, Run, scratch, sh};

use super::{PODMAN, with_programs};

#[test]
fn a_privileged_container_has_all_of_the_guest_and_nothing_of_the_host() {
    let script = "grep CapEff /proc/self/status
        echo $(find /dev -type b -o -type c | grep -v pts | sort)
        echo 77 >/proc/sys/vm/swappiness
        cat /proc/sys/vm/swappiness /sys/fs/cgroup/cgroup.controllers
        mkdir /sys/fs/cgroup/own /tmp/huge
        mount -t hugetlbfs none /tmp/huge
        mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
        mount -t bpf none /sys/fs/bpf
        grep -q write_bytes /proc/self/io
        cat /proc/keys >/dev/null";
    let swappiness = || std::fs::read("/proc/sys/vm/swappiness").unwrap();
    let before = swappiness();
    let output = PODMAN.run(&["--privileged", "busybox", "sh", "-ec", script]);
    assert_eq!(
        output.ok(),
        "CapEff:\t000001ffffffffff\n\
         /dev/full /dev/fuse /dev/kmsg /dev/loop-control /dev/loop0 /dev/loop1 /dev/loop2 \
         /dev/loop3 /dev/loop4 /dev/loop5 /dev/loop6 /dev/loop7 /dev/net/tun /dev/null \
         /dev/random /dev/tty /dev/urandom /dev/zero\n\
         77\ncpuset cpu io memory hugetlb pids rdma misc"
    );
    assert_eq!(swappiness(), before);
}

#[test]
fn one_notice_tells_of_the_hosts_devices() {
    let output = Container::busybox()
        .privileged()
        .sh("test ! -e /dev/kvm")
        .run();
    output.ok();
    assert_eq!(output.stderr.lines().count(), 1, "{output}");
    assert!(output.stderr.contains("2 of the host's are left out"));
}

#[test]
fn an_ext4_image_in_a_volume_is_mounted_and_written() {
    let dir = scratch();
    let volume = format!("--volume={}:/v", dir.path().display());
    let script = "truncate --size=8M /v/image && mkfs.ext4 -q /v/image && mkdir /disk
        mount -o loop /v/image /disk && echo kept >/disk/file && umount /disk";
    let flags = ["--privileged", "--volume=/dev:/dev", &volume];
    PODMAN.run(&with_programs(&flags, script)).ok();
    let mut read = sh("debugfs -R 'cat /file' image");
    assert_eq!(read.current_dir(&dir).run().ok(), "kept");
}

#[test]
fn fuse_and_tun_need_only_their_device_and_capability() {
    let flags = [
        "--device=/dev/fuse",
        "--device=/dev/net/tun",
        "--cap-add=SYS_ADMIN,NET_ADMIN",
    ];
    let script = "mkdir /lower /upper && bindfs /lower /upper && echo through >/upper/file
        cat /lower/file && stat --file-system --format=%T /upper
        /usr/bin/ip tuntap add tun7 mode tun
        cat /sys/class/net/tun7/tun_flags
        test ! -e /dev/kmsg";
    let output = PODMAN.run(&with_programs(&flags, script));
    assert_eq!(output.ok(), "through\nfuseblk\n0x1801");
}

#[test]
fn an_annotation_sets_a_sysctl_that_is_global_under_runc() {
    let run = |annotation| {
        let path = "/proc/sys/vm/max_map_count";
        PODMAN.run(&["--annotation", annotation, "busybox", "cat", path])
    };
    assert_eq!(
        run("io.runxc.sysctl.vm.max_map_count=262144").ok(),
        "262144"
    );
    run("io.runxc.sysctl.vm.nonsense=1").fails_with("set sysctl vm.nonsense");
}
