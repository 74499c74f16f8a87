use runxc_tests::{Container, Run, is_full, json, sh, wait_until};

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
