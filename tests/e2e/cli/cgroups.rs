//! The host's side of a container is in its cgroup, under each kind of cgroup manager.

use std::fs;
use std::path::Path;

use runxc_tests::{Container, LoopMount, Run, Running, Tmpfs, scratch, sh, skip};

fn waiting() -> Container {
    // The root may be on a tmpfs, and would then add to the limit.
    let container = Container::busybox().set("/root/readonly", true);
    container.memory_mib(64).sh("echo up; sleep 999")
}

/// Runs one of this directory's scripts in new namespaces, in the bundle, with the ID as `$1`.
fn isolated(container: &Container, script: &str) -> Running {
    container.cli();
    sh(r#"exec unshare --mount --net --pid --fork --kill-child --mount-proc bash -c "$1" sh "$2""#)
        .args([script, &container.id])
        .current_dir(container.bundle())
        .start()
}

#[test]
fn version_2() {
    if !Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        skip!("this host has cgroup v1");
    }
    let container = waiting().sh("echo up; read -r _; tail /dev/zero");
    let mut running = container.command(&["run", "--keep"]).start();
    running.wait_for("up");
    let dir = Path::new("/sys/fs/cgroup").join(&container.id);
    let read = |name: &str| fs::read_to_string(dir.join(name)).unwrap();
    assert_eq!(
        read("cgroup.procs").lines().count(),
        2,
        "the proxy and the monitor"
    );
    let limit: u64 = read("memory.max").trim().parse().unwrap();
    assert!((65 << 20..192 << 20).contains(&limit), "{limit}");

    let update = |flag| container.command(&["update", flag]).run();
    update("--cpu-quota=90000").ok();
    assert_eq!(read("cpu.max"), "90000 100000\n");
    update("--memory=1g").fails_with("the VM has room for 64 MiB");
    container.command(&["pause"]).run().ok();
    assert!(read("cgroup.events").contains("frozen 1"));
    container.command(&["resume"]).run().ok();

    std::io::Write::write_all(&mut running.take_stdin(), b"\n").unwrap();
    running.wait().exits_with(137);
    assert!(
        !read("memory.events").contains("oom_kill 0"),
        "engines watch this counter"
    );
    container.command(&["delete"]).run().ok();
    assert!(!dir.exists());
}

#[test]
fn only_a_writable_directory_in_memory_adds_to_the_limit() {
    if !Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        skip!("this host has cgroup v1");
    }
    let (disk, memory) = (LoopMount::ext4(), scratch());
    let _tmpfs = Tmpfs::mount(memory.path(), "8m");
    let overlay = r#"cd "$1"; mkdir lower 'the upper' work overlay; touch file
        mount -t overlay -o "lowerdir=$1/lower,upperdir=$1/the upper,workdir=$1/work" none overlay"#;
    for place in [disk.path(), memory.path()] {
        sh(overlay).arg(place).run().ok();
    }
    let (outer, inner) = (disk.path().join("outer"), disk.path().join("outer/inner"));
    fs::create_dir_all(&inner).unwrap();
    let _submount = Tmpfs::mount(&inner, "8m");
    let submounts = r#"cd "$1"; mkdir -p fixed/inner layered/inner
        mount -t tmpfs -o ro none fixed/inner; mount --bind "$2/overlay" layered/inner"#;
    sh(submounts).args([disk.path(), memory.path()]).run().ok();
    let limit = |container: Container| -> u64 {
        let mut running = container.spawn();
        running.wait_for("up");
        let file = format!("/sys/fs/cgroup/{}/memory.max", container.id);
        fs::read_to_string(file).unwrap().trim().parse().unwrap()
    };
    let plain = limit(waiting());
    for (source, access, added_mib) in [
        (memory.path().into(), "rw", 64),
        (memory.path().join("overlay"), "rw", 64),
        (memory.path().join("lower"), "ro", 0),
        (memory.path().join("file"), "rw", 0),
        (disk.path().join("lower"), "rw", 0),
        (disk.path().join("overlay"), "rw", 0),
        (outer.clone(), "rw", 64),
        (outer.clone(), "ro", 64),
        (outer.clone(), "rro", 0),
        (disk.path().join("fixed"), "rw", 0),
        (disk.path().join("layered"), "rw", 64),
    ] {
        let added = limit(waiting().bind(&source, "/v", access)) - plain;
        assert_eq!(added >> 20, added_mib, "{source:?} {access}");
    }
}

#[test]
#[ignore = "long"]
fn version_1() {
    if !runxc_tests::is_in_testbed() {
        skip!("it makes cgroup hierarchies, so it runs only in the testbed");
    }
    isolated(&waiting(), include_str!("cgroup_v1.sh"))
        .wait()
        .ok();
}

#[test]
#[ignore = "long"]
fn systemd() {
    if !runxc_tests::is_in_testbed() {
        skip!("it boots systemd, so it runs only in the testbed");
    }
    let container = waiting();
    let path = format!("machine.slice:test:{}", container.id);
    let container = container.set("/linux/cgroupsPath", path);
    isolated(&container, include_str!("cgroup_systemd.sh"))
        .wait()
        .ok();
}
