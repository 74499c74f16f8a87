//! Killing the reported process ends the container, and nothing of it stays.

use std::fs;
use std::path::Path;

use runxc_tests::{Network, Podman, Run, Runtime, on_both, sh, wait_until};

on_both!(killing_the_reported_pid_leaves_nothing);

fn killing_the_reported_pid_leaves_nothing(runtime: Runtime) {
    let network = Network::create();
    let namespace = network.server_namespace();
    let devices = || {
        let script = r#"nsenter --net="$1" sh -c 'ls /proc/net/dev_snmp6; tc qdisc show'"#;
        sh(script).arg(&namespace).run().ok()
    };
    let devices_before = devices();
    let flag = format!("--network=ns:{}", namespace.display());
    let container = Podman(runtime).detach(&[&flag, "busybox", "sleep", "9999"]);
    let facts = container.inspect("{{.State.Pid}} {{.Id}}");
    let (pid, id) = facts.split_once(' ').unwrap();

    let cgroups = || {
        sh(r#"find /sys/fs/cgroup -name "*$1*" ! -name '*conmon*' 2>/dev/null || true"#)
            .arg(id)
            .run()
            .ok()
    };
    let mut members = String::new();
    for cgroup in cgroups().lines() {
        let list = r#"find "$1" -name cgroup.procs -exec cat {} +"#;
        members += &(sh(list).arg(cgroup).run().ok() + "\n");
    }
    assert!(members.lines().any(|member| member == pid), "{members}");

    sh(r#"kill -KILL "$1""#).arg(pid).run().ok();
    assert_eq!(container.command(&["wait"]).run().ok(), "137");
    for member in members.split_whitespace() {
        wait_until("a process to end", || {
            !Path::new("/proc").join(member).exists()
        });
    }
    container.command(&["rm"]).run().ok();
    assert_eq!(cgroups(), "");
    assert_eq!(devices(), devices_before);
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(id), "{mounts}");
}
