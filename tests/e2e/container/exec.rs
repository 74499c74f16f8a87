//! `exec` runs inside the container.

use runxc_tests::{Podman, Run, Runtime, on_both};

use super::{busybox, idle};

on_both!(
    exec_joins_the_container_and_ends_with_it,
    #[ignore = "long"]
    podman_exec_and_health_checks_see_the_container,
);

fn exec_joins_the_container_and_ends_with_it(runtime: Runtime) {
    let (container, mut running) = idle(busybox(runtime));
    let seen = container.exec(
        r#"for kind in cgroup ipc mnt net pid uts; do
            test $(readlink /proc/self/ns/$kind) = $(readlink /proc/1/ns/$kind)
        done
        cmp /proc/self/cgroup /proc/1/cgroup
        ls /proc/1/fd | xargs
        exec /bin/ps -o comm"#,
    );
    assert_eq!(seen.ok(), "0 1 2\nCOMMAND\nsleep\nps");

    let mut other = container.command(&["exec", "--user", "7:8", "--cwd", "/tmp", "--env", "A=b"]);
    let script = "echo $(id -u) $(id -g) $PWD $A $$.; exec sleep 9999";
    let mut other = other.args(["sh", "-c", script]).start();
    other.wait_for(".\n");
    assert!(
        other.stdout().starts_with("7 8 /tmp b "),
        "{}",
        other.stdout()
    );
    container.kill("KILL");
    running.wait().exits_with(137);
    other.wait().exits_with(137);
}

fn podman_exec_and_health_checks_see_the_container(runtime: Runtime) {
    let check = [
        "--health-cmd=test -e /dev/shm/well",
        "--health-interval=disable",
    ];
    let container = Podman(runtime).detach(&[&check[..], &["busybox", "sleep", "9999"]].concat());
    let listing = container.exec("exec ps -o pid,args").ok();
    let rows: Vec<_> = listing.lines().skip(1).map(str::trim).collect();
    assert!(rows.len() == 2 && rows[0] == "1 sleep 9999", "{listing}");

    container
        .command(&["healthcheck", "run"])
        .run()
        .exits_with(1);
    container.exec("touch /dev/shm/well").ok();
    container.command(&["healthcheck", "run"]).run().ok();
}
