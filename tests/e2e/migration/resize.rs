use std::path::Path;

use runxc_tests::{Container, Run, is_full, json, sh, skip, wait_until};

/// The memory of the container's processes on the host, in MiB.
fn on_the_host(container: &Container) -> u64 {
    let mut sum = sh(
        r#"cat $(grep -ls "/$1" /proc/[0-9]*/cgroup | sed s/cgroup/status/) |
        awk '/^RssAnon/ { sum += $2 } END { print int(sum / 1024) }'"#,
    );
    sum.arg(&container.id).run().stdout.trim().parse().unwrap()
}

#[test]
fn memory_and_cpus_grow_and_shrink() {
    let (most, used) = if is_full() { (1024, 900) } else { (384, 256) };
    let space = json!({"type": "tmpfs", "destination": "/space", "options": ["size=2g"]});
    let container = Container::busybox()
        .memory_mib(128)
        .annotation("io.runxc.max-memory", &format!("{most}m"))
        .annotation("io.runxc.max-cpus", "2")
        .push("/mounts", space)
        .sh("echo up; exec sleep 1d");
    let mut running = container.spawn();
    running.wait_for("up");
    let update = |flag: &str| container.command(&["update", flag]).run();
    let facts = || container.exec("nproc; cat /sys/fs/cgroup/memory.max").ok();
    assert_eq!(facts(), "1\n134217728");

    update(&format!("--memory={}m", most + 2)).fails_with("io.runxc.max-memory");
    update(&format!("--memory={most}m")).ok();
    update("--cpu-quota=200000").ok();
    assert_eq!(facts(), format!("2\n{}", most << 20));
    container
        .exec(&format!(
            "dd if=/dev/zero of=/space/file bs=1M count={used}"
        ))
        .ok();
    let grown = on_the_host(&container);
    assert!(grown > used, "{grown} MiB");

    container.exec("rm /space/file").ok();
    update("--memory=128m").ok();
    update("--cpu-quota=100000").ok();
    assert_eq!(facts(), "1\n134217728");
    wait_until("the host to get it back", || on_the_host(&container) < 128);
    println!("{grown} MiB on the host, then {}", on_the_host(&container));
    container
        .exec("dd if=/dev/zero of=/dev/null bs=200M count=1")
        .exits_with(137);
    assert!(!running.has_ended());
}

#[test]
fn a_container_with_a_ceiling_gives_its_cache_back_when_its_host_is_short() {
    if !Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
        || !Path::new("/proc/pressure").exists()
    {
        skip!("it needs cgroup v2 and PSI");
    }
    let container = Container::busybox()
        .capability("CAP_SYSLOG")
        .memory_mib(256)
        .annotation("io.runxc.max-memory", "512m");
    let (host, path) = (
        format!("/sys/fs/cgroup/{}", container.id),
        format!("/{}/own", container.id),
    );
    let container = container
        .set("/linux/cgroupsPath", path)
        .sh("echo up; exec sleep 1d");
    container.rootfs.write("data", vec![1; 100 << 20]);
    let mut running = container.spawn();
    running.wait_for("up");
    let read = || {
        container.exec("cat /data /data >/dev/null").ok();
        assert!(on_the_host(&container) > 100);
    };
    read();
    // A neighbour keeps asking for a little more than is left, and is held up.
    let script = "echo 1G >$1/memory.reclaim || :; echo $(($(cat $1/memory.current) + 8000000)) >$1/memory.high
        mkdir $1/neighbour; echo $$ >$1/neighbour/cgroup.procs
        while :; do dd if=/dev/zero of=/dev/null bs=12M count=1 status=none; done";
    let neighbour = sh(script).arg(&host).start();
    wait_until("the host to get it back", || on_the_host(&container) < 50);
    let log = container.exec("dmesg").ok();
    assert!(
        log.contains("drop_caches: 3"),
        "the guest's own ageing has freed it: {log}"
    );
    sh("echo 1 >$1/neighbour/cgroup.kill; echo max >$1/memory.high")
        .arg(&host)
        .run()
        .ok();
    drop(neighbour);
    read();
    drop((running, container));
    sh("rmdir $1/neighbour $1").arg(&host).run().ok();
}
