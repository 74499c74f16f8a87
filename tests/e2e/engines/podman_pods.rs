//! The members of a podman pod share localhost, IPC and /dev/shm.

use runxc_tests::{Podman, Run, Runtime, on_both};

on_both!(
    #[ignore = "long"]
    members_share_and_stop_gracefully,
    #[ignore = "long"]
    network_of_another_container,
);

const SERVER: &str = "echo served >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp";

fn members_share_and_stop_gracefully(runtime: Runtime) {
    let podman = Podman(runtime);
    // Podman splits this at every space.
    let pod = podman.pod(&["--infra-command=sh -c trap${IFS}exit${IFS}TERM;sleep${IFS}999&wait"]);
    let script = format!(
        "{SERVER}; trap 'sleep 3; exit 5' TERM; echo shared >/dev/shm/file; sleep 999 & wait"
    );
    let server = podman.detach(&["--pod", &pod.name, "busybox", "sh", "-ec", &script]);
    let ipc = server
        .exec("until [ -e /dev/shm/file ]; do sleep 1; done; readlink /proc/1/ns/ipc")
        .ok();

    let client = "wget -qO- 127.0.0.1; cat /dev/shm/file; readlink /proc/1/ns/ipc; hostname";
    let seen = podman
        .run(&["--pod", &pod.name, "busybox", "sh", "-ec", client])
        .ok();
    assert_eq!(seen, format!("served\nshared\n{ipc}\n{}", pod.name));

    // The infra container goes first, and must not take the VM along.
    podman
        .command(&["pod", "stop", "--time=120", &pod.name])
        .run()
        .ok();
    assert_eq!(server.inspect("{{.State.ExitCode}}"), "5");
}

fn network_of_another_container(runtime: Runtime) {
    let podman = Podman(runtime);
    let server = podman.detach(&["busybox", "sh", "-ec", &format!("{SERVER}; sleep 999")]);
    let network = format!("--network=container:{}", server.name);
    let client = "until wget -qO- 127.0.0.1; do sleep 1; done";
    assert_eq!(
        podman.run(&[&network, "busybox", "sh", "-c", client]).ok(),
        "served"
    );
}
