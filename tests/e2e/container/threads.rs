//! The library in a program with threads, in which a fork without an exec would not be safe.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use runxc_tests::{Container, Run, checkout, scratch, wait_until};

#[test]
fn threads_create_exec_into_and_delete_containers_at_once() {
    let prefix = scratch();
    let program = prefix.path().join("bin/threads");
    let built = env::current_exe()
        .unwrap()
        .with_file_name("../examples/threads");
    fs::create_dir(prefix.path().join("bin")).unwrap();
    // Another test's fork would inherit a descriptor that writes the program, and keep it busy.
    Command::new("cp").arg(built).arg(&program).run().ok();
    symlink(
        checkout().join("target/stage/lib"),
        prefix.path().join("lib"),
    )
    .unwrap();

    let first = Container::busybox();
    let second = Container::busybox().sharing_state_with(&first);
    let containers = [first, second].map(|container| container.args(&["sleep", "1d"]));
    let mut threads = Command::new(program);
    threads.arg(containers[0].bundle().join("state"));
    threads
        .arg("test -e /proc/xlibos/stats && cat /proc/sys/kernel/random/boot_id >/boot_id; exit 7");
    for container in &containers {
        assert_eq!(container.status(), "absent");
        threads.arg(format!("{}={}", container.id, container.bundle().display()));
    }
    let output = threads.run().ok();

    let boot_ids = containers.each_ref().map(|container| {
        assert!(output.contains(&format!("{}: 7", container.id)), "{output}");
        assert_eq!(container.status(), "absent");
        wait_until("its monitor to end", || {
            container.helper("runxc:monitor").is_none()
        });
        fs::read_to_string(container.rootfs.join("boot_id")).unwrap()
    });
    assert_ne!(boot_ids[0], boot_ids[1]);
}
