//! Device nodes, whiteouts and `trusted.*` attributes, on a volume.

use std::os::unix::fs::FileTypeExt;

use runxc_tests::{LoopMount, Run, Runtime, on_both, scratch, sh, skip};
use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;

use super::busybox;

on_both!(
    they_work_in_the_container_and_last,
    a_default_acl_decides_a_device_node_s_mode
);

fn they_work_in_the_container_and_last(runtime: Runtime) {
    let volume = scratch();
    if setxattr(volume.path(), "user.x", b"", XattrFlags::empty()) == Err(Errno::OPNOTSUPP) {
        skip!("they need user.* attributes, which tmpfs has from Linux 6.6");
    }
    let container = |script| {
        let container = busybox(runtime).bind(&volume, "/v", "rw");
        let container = container
            .capability("CAP_MKNOD")
            .capability("CAP_SYS_ADMIN");
        container.install("special_files").sh(script).run().ok()
    };
    container(
        "cd /v; mkdir d; mknod -m 640 zero c 1 5; mv zero d; mknod disk b 259 70000; special_files",
    );
    let found = container(
        "cd /v; stat -c '%n %F %a %t %T' d/zero old; stat -c '%F %t %T' disk; head -c3 d/zero | wc -c",
    );
    let expected = "d/zero character special file 640 1 5\nold character special file 0 0 0\n\
        block special file 103 11170\n3";
    assert_eq!(found, expected);
    let on_host = volume.path().join("d/zero").metadata().unwrap().file_type();
    assert_eq!(on_host.is_char_device(), runtime == Runtime::Runc);
}

fn a_default_acl_decides_a_device_node_s_mode(runtime: Runtime) {
    let disk = LoopMount::ext4();
    let prepare = "mkdir acl plain; setfacl --default --modify u::r,g::rw,o::- acl";
    sh(prepare).current_dir(disk.path()).run().ok();
    let container = busybox(runtime).bind(disk.path(), "/v", "rw");
    let container = container
        .capability("CAP_MKNOD")
        .sh("cd /v; umask 022; mknod acl/node c 1 5; mknod plain/node c 1 5; stat -c %a */node");
    assert_eq!(container.run().ok(), "460\n644");
}
