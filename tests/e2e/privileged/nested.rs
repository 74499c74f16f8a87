//! Container engines and systemd inside a container.

use std::time::Duration;

use runxc_tests::{Container, Run, checkout, is_installed, missing, scratch, wait_until};

use super::{PODMAN, with_programs};

const LIMIT: Duration = Duration::from_secs(1200);

/// The engine's storage is on the container's root, or on a volume.
fn build_and_serve(engine: &str, has_volume: bool) {
    if !is_installed(engine) {
        missing!("{engine} is not installed; see tests/e2e/privileged/packages");
    }
    let dir = scratch();
    let volume = format!("--volume={}:/var/lib", dir.path().display());
    let image = checkout().join("target/podman/busybox.tar");
    let image = format!("--volume={}:/busybox.tar:ro", image.display());
    let engine = format!("--env=ENGINE={engine}");
    let mut flags = vec!["--privileged", "--network=bridge", &image, &engine];
    flags.extend(has_volume.then_some(&*volume));
    let container = PODMAN.reserve();
    let mut run = container.run_command(&with_programs(&flags, include_str!("engine.sh")));
    assert_eq!(run.run_within(LIMIT).ok(), "overlay\nbuilt\nring 0");
}

#[test]
fn exec_follows_the_first_process_into_a_cgroup_of_its_own() {
    let script = "cd /sys/fs/cgroup; mkdir own; echo 1 >own/cgroup.procs
        echo +memory >cgroup.subtree_control; echo moved; exec sleep 999";
    let container = Container::busybox().privileged().sh(script);
    let mut running = container.spawn();
    running.wait_for("moved");
    assert_eq!(container.exec("cat /proc/self/cgroup").ok(), "0::/own");
}

#[test]
#[ignore = "long"]
fn docker_in_podman() {
    build_and_serve("docker", false);
}

#[test]
#[ignore = "long"]
fn podman_in_podman() {
    build_and_serve("podman", true);
}

#[test]
#[ignore = "long"]
fn systemd_runs_a_service_with_limits_and_stops() {
    if !is_installed("systemctl") {
        missing!("systemd is not installed; see tests/e2e/privileged/packages");
    }
    let script = "echo ID=test >/etc/os-release && : >/etc/machine-id
        exec /lib/systemd/systemd --unit=basic.target";
    let flags = ["--privileged", "--systemd=always"];
    let container = PODMAN.detach(&with_programs(&flags, script));
    let state = || container.exec("systemctl is-system-running --wait");
    wait_until("systemd answers", || {
        !matches!(state().stdout.trim(), "" | "offline")
    });
    let failed = container.exec("systemctl --failed").ok();
    assert_eq!(state().stdout.trim(), "running", "{failed}");
    let limits = "systemd-run --unit=own -p MemoryMax=20M -p TasksMax=7 /usr/bin/sleep 999
        cd /sys/fs/cgroup/system.slice/own.service && cat memory.max pids.max";
    assert_eq!(container.exec(limits).ok(), "20971520\n7");
    container.command(&["stop", "--time=100"]).run().ok();
    // Its last step is to halt, which Linux reports as SIGINT for a PID namespace.
    assert_eq!(container.inspect("{{.State.ExitCode}}"), "130");
}
