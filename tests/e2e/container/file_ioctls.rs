//! Reflinks, extents and flags are those of the host's file system.

use std::fs;

use runxc_tests::{Container, LoopMount, Run, Runtime, on_both, sh};

on_both!(
    a_reflink_replaces_what_was_cached,
    a_file_system_without_reflinks_refuses_them,
    extents_are_the_hosts,
    the_owner_changes_flags,
    each_harmless_flag_does_what_it_does_on_the_host,
);

fn in_volume(runtime: Runtime, disk: &LoopMount, access: &str) -> Container {
    let container = Container::system().runtime(runtime);
    (container.bind(disk.path(), "/v", access)).set("/process/cwd", "/v")
}

fn on_host(disk: &LoopMount, script: &str) -> String {
    sh(script).current_dir(disk.path()).run().ok()
}

fn a_reflink_replaces_what_was_cached(runtime: Runtime) {
    let disk = LoopMount::xfs();
    let script = r#"
import fcntl, os, struct
FICLONE, FICLONERANGE = 0x40049409, 0x4020940d
source, whole, part = (os.open(name, os.O_RDWR | os.O_CREAT) for name in ["source", "whole", "part"])
data = b"a" * 4096 + b"b" * 4096 + b"end"
os.write(source, data), os.write(whole, b"old"), os.write(part, b"c" * 8192)
fcntl.ioctl(whole, FICLONE, source)
assert os.pread(whole, 99999, 0) == data
fcntl.ioctl(part, FICLONERANGE, struct.pack("4q", source, 4096, 4096, 0))
assert os.pread(part, 99999, 0) == b"b" * 4096 + b"c" * 4096
fcntl.ioctl(part, FICLONERANGE, struct.pack("4q", source, 4096, 0, 8192))
assert os.lseek(part, 0, os.SEEK_END) == 12291 and os.pread(part, 99999, 8192) == data[4096:]
os.pwrite(source, b"new", 0)
assert os.pread(whole, 3, 0) == b"aaa"
"#;
    (in_volume(runtime, &disk, "rw")
        .args(&["python3", "-c", script])
        .run())
    .ok();
    assert!(on_host(&disk, "filefrag -v whole").contains("shared"));
}

fn a_file_system_without_reflinks_refuses_them(runtime: Runtime) {
    let disk = LoopMount::ext4();
    let script = "echo data >source; for copy in a b; do
        cp --reflink=always source $copy 2>&1 | grep -c 'not supported'; cp source $copy; cat $copy
    done";
    let output = in_volume(runtime, &disk, "rw").sh(script).run().ok();
    assert_eq!(output, "1\ndata\n1\ndata");
}

fn extents_are_the_hosts(runtime: Runtime) {
    let disk = LoopMount::ext4();
    // More than one answer holds, and a count that needs none.
    let write = r#"
import fcntl, os, struct
file = os.open("file", os.O_WRONLY | os.O_CREAT)
for number in range(400):
    os.pwrite(file, b"x", number * 8192)
query = struct.pack("2q4I", 0, -1, 1, 0, 0, 0)
print(struct.unpack("2q4I", fcntl.ioctl(file, 0xc020660b, query))[3])
"#;
    let container = || in_volume(runtime, &disk, "rw");
    assert_eq!(
        container().args(&["python3", "-c", write]).run().ok(),
        "400"
    );
    let list = "/usr/sbin/filefrag -v file . | grep -v '^Filesystem'";
    assert_eq!(container().sh(list).run().ok(), on_host(&disk, list));
}

fn the_owner_changes_flags(runtime: Runtime) {
    let disk = LoopMount::ext4();
    on_host(&disk, "touch file; mkdir dir; chattr +A file");
    let list = "lsattr -d file dir";
    let change = format!("chattr -A +d file && chattr +D dir && {list}");
    let before = on_host(&disk, list);
    (in_volume(runtime, &disk, "ro").sh(&change).run()).fails_with("Read-only file system");
    let other = in_volume(runtime, &disk, "rw").set("/process/user/uid", 1000);
    other.sh(&change).run().fails_with("not permitted");
    let immutable = in_volume(runtime, &disk, "rw").sh("chattr +i file");
    immutable.run().fails_with("not permitted");
    assert_eq!(on_host(&disk, list), before);
    let after = in_volume(runtime, &disk, "rw").sh(&change).run().ok();
    assert_eq!(after, on_host(&disk, list));
    assert_ne!(after, before);
}

/// ext4 refuses some of them, and ignores others.
fn each_harmless_flag_does_what_it_does_on_the_host(runtime: Runtime) {
    let disk = LoopMount::ext4();
    let try_all = |place: &str| {
        format!(
            "mkdir {place} && cd {place} && for flag in A c C d D m s S t T u; do
                mkdir $flag; chattr +$flag $flag 2>&1 || true; lsattr -d $flag; done"
        )
    };
    let inside = in_volume(runtime, &disk, "rw").sh(&try_all("inside"));
    assert_eq!(inside.run().ok(), on_host(&disk, &try_all("outside")));
}

#[test]
fn no_privilege_leaves_a_projects_quota_or_freezes_a_file() {
    let disk = LoopMount::xfs();
    fs::create_dir(disk.path().join("dir")).unwrap();
    let before = on_host(&disk, "chattr +P dir; lsattr -d dir");
    for change in ["-P", "+i", "+a"] {
        let container = in_volume(Runtime::Runxc, &disk, "rw").privileged();
        let output = container.sh(&format!("chattr {change} dir")).run();
        output.fails_with("not permitted");
    }
    assert_eq!(on_host(&disk, "lsattr -d dir"), before);
}
