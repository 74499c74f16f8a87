//! The members of a podman pod share localhost, IPC and /dev/shm.

use runxc_tests::{Podman, Run, Runtime, on_both, unique_name};

on_both!(
    #[ignore = "long"]
    members_share_and_stop_gracefully,
    #[ignore = "long"]
    network_of_another_container,
);

const SERVER: &str = "echo served >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp";

struct Pod(Podman, String);

impl Drop for Pod {
    fn drop(&mut self) {
        let _ = self
            .0
            .command(&["pod", "rm", "--force", "--time=0", &self.1])
            .run();
    }
}

fn members_share_and_stop_gracefully(runtime: Runtime) {
    let podman = Podman(runtime);
    let pod = Pod(podman, unique_name());
    let infra = [
        "--infra-image=busybox",
        "--infra-command=sh -c 'trap exit TERM; sleep 999 & wait'",
    ];
    podman
        .command(&["pod", "create", "--name", &pod.1])
        .args(infra)
        .run()
        .ok();
    let script = format!(
        "{SERVER}; trap 'sleep 3; exit 5' TERM; echo shared >/dev/shm/file; sleep 999 & wait"
    );
    let server = podman.detach(&["--pod", &pod.1, "busybox", "sh", "-ec", &script]);
    let ipc = server
        .exec("until [ -e /dev/shm/file ]; do sleep 1; done; readlink /proc/1/ns/ipc")
        .ok();

    let client = "wget -qO- 127.0.0.1; cat /dev/shm/file; readlink /proc/1/ns/ipc; hostname";
    let seen = podman
        .run(&["--pod", &pod.1, "busybox", "sh", "-ec", client])
        .ok();
    assert_eq!(seen, format!("served\nshared\n{ipc}\n{}", pod.1));

    // The infra container goes first, and must not take the VM along.
    podman
        .command(&["pod", "stop", "--time=120", &pod.1])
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
