//! The root and volumes behave as local file systems.

use std::fs;
use std::process::Command;

use runxc_tests::{Container, LoopMount, Podman, Run, Runtime, on_both, program, scratch, sh};

use super::busybox;

on_both!(
    files_behave_and_are_on_the_host_after_the_exit,
    birth_times_are_the_hosts,
    direct_io_needs_only_a_sector,
    #[ignore = "long"]
    files_behave_on_the_engines_overlay,
    #[ignore = "long"]
    a_very_large_tree_can_be_walked,
);

fn files_behave_and_are_on_the_host_after_the_exit(runtime: Runtime) {
    let volume = scratch();
    let below = volume.path().join("below");
    fs::create_dir(&below).unwrap();
    let container = busybox(runtime).install("file_semantics");
    let container = container.bind(&volume, "/volume", "rw").sh(r#"
        file_semantics /root /volume
        cat /volume/below/file
        test $(stat -c %d /volume) != $(stat -c %d /volume/below)"#);
    // The submount exists only in this mount namespace, and goes with it.
    let script = r#"mount -t tmpfs tmpfs "$0"; echo in a submount >"$0/file"; exec "$@""#;
    let run = container.command(&["run"]);
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "sh", "-ec", script]).arg(below);
    unshare.arg(run.get_program()).args(run.get_args());
    let output = unshare.current_dir(container.bundle()).run().ok();

    let host = scratch();
    let on_the_host = Command::new(program("file_semantics"))
        .arg(host.path())
        .run();
    assert_eq!(output, on_the_host.stdout.repeat(2) + "in a submount");
    for dir in [&container.rootfs.join("root"), volume.path()] {
        assert_eq!(fs::read_to_string(dir.join("mapped")).unwrap(), "abcdef");
    }
}

fn birth_times_are_the_hosts(runtime: Runtime) {
    const LIST: &str = r"stat -c '%n %.9W' . *";
    let volume = scratch();
    let on_host = |script| sh(script).current_dir(&volume).run().ok();
    // So many that the guest looks most of them up ahead.
    on_host("touch {1..50}; mkdir directory; ln -s 1 link");
    let container = Container::system().runtime(runtime);
    let container = container.bind(&volume, "/volume", "rw");
    let script = format!("cd /volume; echo >new; mkdir new-directory; echo >>2; {LIST} | sort");
    let (inside, outside) = (container.sh(&script).run().ok(), on_host(LIST));
    assert!(!outside.contains(" 0."), "the host keeps none: {outside}");
    let mut outside = Vec::from_iter(outside.lines());
    outside.sort();
    assert_eq!(Vec::from_iter(inside.lines()), outside);
}

fn direct_io_needs_only_a_sector(runtime: Runtime) {
    let disk = LoopMount::ext4();
    let container = busybox(runtime).bind(disk.path(), "/v", "rw");
    assert_eq!(
        container.program(&["direct_io", "/v/file"]).run().ok(),
        "512"
    );
}

fn files_behave_on_the_engines_overlay(runtime: Runtime) {
    let volume = format!("--volume={}:/check:ro", program("file_semantics").display());
    let script = "/check /root; echo added >>/etc/passwd; rm /etc/group; mv /home /moved";
    let container = Podman(runtime).reserve();
    container
        .run_command(&[&volume, "busybox", "sh", "-ec", script])
        .run()
        .ok();
    let changes = container.command(&["diff"]).run().ok();
    for change in [
        "A /root/mapped",
        "C /etc/passwd",
        "D /etc/group",
        "A /moved",
    ] {
        assert!(changes.lines().any(|line| line == change), "{changes}");
    }
}

/// More files than the container may have descriptors, or the guest can cache.
fn a_very_large_tree_can_be_walked(runtime: Runtime) {
    let volume = scratch();
    let fill = r#"cd "$1"; mkdir flat; seq 30000 | (cd flat; xargs touch)
        for n in $(seq 100); do mkdir $n; (cd $n; touch {1..200}); done"#;
    sh(fill).arg(volume.path()).run().ok();
    let container = busybox(runtime)
        .memory_mib(64)
        .bind(&volume, "/volume", "ro");
    let container = container.sh("find /volume -type f -size 0 | sort -u | wc -l");
    let limit = 5 * runxc_tests::TIME_LIMIT;
    assert_eq!(container.command(&["run"]).run_within(limit).ok(), "50000");
}
