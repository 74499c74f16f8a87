//! A checkpoint that fails leaves the container, and any earlier snapshot, as they were.

use std::fs;

use runxc_tests::{Container, Counter, Run, checkout, scratch, sh};

#[test]
fn a_kernel_that_keeps_no_files_open_is_saved_too() {
    let dir = scratch();
    let script = r#"mkdir own; cp "$1"/* own; printf 'kernel_folder = "%s"\nkernel = "own"' "$PWD" >config.toml
        at=$(grep --byte-offset --only-matching --text --max-count=1 fuse.pause_keeping own/vmlinux)
        printf fuse.other | dd of=own/vmlinux bs=1 seek="${at%%:*}" conv=notrunc status=none"#;
    let kernel = checkout().join("target/stage/lib/runxc/kernels/default");
    sh(script).arg(kernel).current_dir(&dir).run().ok();
    let (container, counter) = Counter::in_container(Container::busybox(), "count");
    let mut run = container.command(&["run"]);
    let mut running = run
        .env("RUNXC_CONFIG", dir.path().join("config.toml"))
        .start();
    running.wait_for("ready");
    container
        .exec("test -e /sys/module/fuse/parameters/other_keeping")
        .ok();

    container.command(&["checkpoint"]).run().ok();
    container.command(&["restore", "--detach"]).run().ok();
    counter.assert_goes_on();
}

#[test]
fn an_earlier_snapshot_outlives_each_failure() {
    let (container, counter) = Counter::in_container(Container::busybox(), "count");
    let mut running = container.spawn();
    running.wait_for("ready");
    let checkpoint = || container.command(&["checkpoint", "--leave-running"]);
    checkpoint().run().ok();
    let dir = container.bundle().join("checkpoint");
    let contents = || sh("ls; cksum *").current_dir(&dir).run().ok();
    let earlier = contents();
    let assert_unharmed = || {
        counter.assert_goes_on();
        assert_eq!(contents(), earlier);
    };

    // The second is that of the directory, when the new snapshot has its name already.
    let mut strace = sh(r#"exec strace -qq --trace=fsync --inject=fsync:error=EIO:when=2 "$@""#);
    let command = container.command(&["checkpoint"]);
    strace.arg(command.get_program()).args(command.get_args());
    let failed = strace.current_dir(container.bundle()).run();
    failed.fails_with("cannot write a snapshot");
    assert_unharmed();

    let mut holder = container.command(&["exec"]);
    let mut holder = (holder.args([
        "sh",
        "-c",
        "exec 3>/t; truncate -s 1G /t; rm /t; echo held; read x; :",
    ]))
    .start();
    holder.wait_for("held");
    checkpoint()
        .run()
        .fails_with("deleted files open that are larger");
    assert_unharmed();
    holder.wait().ok();

    checkpoint().run().ok();
    assert_ne!(contents(), earlier);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
}
