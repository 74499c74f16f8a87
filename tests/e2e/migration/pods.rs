//! A pod is saved and moved whole.

use runxc_tests::{Container, Counter, Hosts, Run, scratch};

#[test]
fn a_pod_moves_and_is_restored_with_a_connection_between_its_containers() {
    let server = Container::busybox().sh(": >/count; exec nc -l -p 7000 -e sh -c 'cat >/count'");
    let client = Container::busybox()
        .sh("mkfifo /fifo; exec 3<>/fifo; until nc 127.0.0.1 7000 <&3; do sleep 1; done");
    let hosts = Hosts::around(server).with_member(client).apart();
    let member = &hosts.members[0];
    for container in [&hosts.sides[0], &member[0]] {
        container.command(&["run", "--detach"]).run().ok();
    }
    let count = |side: usize, number: usize| {
        member[side]
            .exec(&format!(
                "until [ -p /fifo ]; do sleep 1; done; echo {number} >/fifo"
            ))
            .ok();
        let counter = Counter(hosts.sides[side].rootfs.join("count"));
        runxc_tests::wait_until("the number", || counter.check() == number);
    };
    count(0, 1);
    let (_, _output) = hosts.move_to(1, &[]);
    assert_eq!(
        [member[0].status(), member[1].status()],
        ["absent", "running"]
    );
    count(1, 2);

    let dir = scratch();
    let image = format!("--image-path={}", dir.path().display());
    member[1]
        .command(&["checkpoint", &image])
        .run()
        .fails_with("give --pod");
    member[1]
        .command(&["checkpoint", "--leave-running", &image])
        .run()
        .ok();
    count(1, 3);
    member[1]
        .command(&["checkpoint", "--pod", &image])
        .run()
        .ok();
    assert_eq!(
        [hosts.sides[1].status(), member[1].status()],
        ["absent", "absent"]
    );
    let restore = || hosts.sides[1].command(&["restore", "--detach", &image]);
    restore().run().fails_with(&format!("[{}]", member[1].id));
    restore().args(hosts.member_options(1)).run().ok();
    count(1, 4);
    member[1].command(&["delete", "--force"]).run().ok();
}
