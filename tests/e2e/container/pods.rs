//! Containers that come and go in one network namespace.

use runxc_tests::{Network, Podman, Run, Runtime, on_both};

use super::{busybox, idle};

on_both!(
    a_namespace_can_be_used_again_after_a_kill,
    #[ignore = "long"]
    each_member_of_a_pod_has_its_network,
);

fn a_namespace_can_be_used_again_after_a_kill(runtime: Runtime) {
    let network = Network::create();
    let joined = || busybox(runtime).namespace("network", network.server_namespace());
    // It is not deleted, so whatever it set up is still there.
    let (first, mut running) = idle(joined());
    runxc_tests::sh(&format!(
        "kill -KILL {} {}",
        running.pid(),
        first.state()["pid"]
    ))
    .run()
    .ok();
    running.wait().exits_with(137);

    let second = joined().capability("CAP_NET_RAW");
    second
        .args(&["ping", "-c", "1", "-W", "60", Network::CLIENT])
        .run()
        .ok();
}

fn each_member_of_a_pod_has_its_network(runtime: Runtime) {
    let pod = Podman(runtime).pod(&["--infra-command=/bin/sleep 9999"]);
    let member = [
        "--pod",
        &pod.name,
        "--cap-add=NET_RAW",
        "busybox",
        "sh",
        "-ec",
    ];
    let script = "set -- $(ip route | grep default); ping -c 1 -W 60 $3 >/dev/null
        echo run >>/dev/shm/runs; wc -l </dev/shm/runs";
    for run in ["1", "2"] {
        assert_eq!(
            Podman(runtime).run(&[&member[..], &[script]].concat()).ok(),
            run
        );
    }
}
