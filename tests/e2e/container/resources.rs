//! Limits on memory, CPUs and processes.

use runxc_tests::{Podman, Run, Runtime, Tmpfs, on_both, scratch};

use super::busybox;

on_both!(
    running_out_of_memory_is_reported,
    limits_hold_and_show_in_the_cgroup,
    files_on_the_hosts_tmpfs_may_take_most_of_the_limit,
    #[ignore = "long"]
    cpu_limits_size_the_vm,
);

fn running_out_of_memory_is_reported(runtime: Runtime) {
    let container = Podman(runtime).reserve();
    let mut run = container.run_command(&["--memory=64m", "busybox", "tail", "/dev/zero"]);
    // conmon leaves a file named oom in its working directory.
    let scratch = scratch();
    run.current_dir(&scratch).run().exits_with(137);
    // On runc, whether podman notices depends on the versions of conmon and cgroups.
    if runtime == Runtime::Runxc {
        assert_eq!(container.inspect("{{.State.OOMKilled}}"), "true");
    }
}

fn limits_hold_and_show_in_the_cgroup(runtime: Runtime) {
    let container = busybox(runtime)
        .memory_mib(64)
        .set("/linux/resources/pids/limit", 20);
    let container = container.sh(r#"nproc
        cd /sys/fs/cgroup
        cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes
        dd if=/dev/zero of=/dev/null bs=48M count=1 2>/dev/null
        exec sh -c 'for n in $(seq 30); do sleep 9999 & done'"#);
    let output = container.run();
    output.fails_with("can't fork");
    // A quota does not hide CPUs from a container on runc.
    let cpus = match runtime {
        Runtime::Runxc => "1".into(),
        Runtime::Runc => std::process::Command::new("nproc").run().ok(),
    };
    assert_eq!(output.stdout, format!("{cpus}\n{}\n", 64 << 20));
}

fn files_on_the_hosts_tmpfs_may_take_most_of_the_limit(runtime: Runtime) {
    let volume = scratch();
    let _tmpfs = Tmpfs::mount(volume.path(), "256m");
    let container = busybox(runtime).memory_mib(256).set("/root/readonly", true);
    let container = container.bind(&volume, "/v", "rw");
    let container = container.sh("echo up; exec sleep 1d");
    let mut running = container.spawn();
    running.wait_for("up");
    let fill = "dd if=/dev/zero of=/v/file bs=64k count=3600; rm /v/file";
    container.exec(fill).ok();
    container.command(&["update", "--memory=256m"]).run().ok();
    container.exec(fill).ok();
}

fn cpu_limits_size_the_vm(runtime: Runtime) {
    let nproc = |flag| Podman(runtime).run(&[flag, "busybox", "nproc"]).ok();
    assert_eq!(nproc("--cpuset-cpus=0"), "1");
    if runtime == Runtime::Runxc {
        assert_eq!(nproc("--cpus=1"), "1");
        assert_eq!(nproc("--cpus=0.5"), "1");
    }
}
