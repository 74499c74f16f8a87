//! Containers that the release started, and that still run.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpStream;

use runxc_tests::{Container, Counter, Hosts, Run, Runtime, json, wait_until};

use super::{on_release, release};

#[track_caller]
fn assert_monitor_is_the_release_s(container: &Container) {
    let monitor = container.helper("runxc:monitor").unwrap();
    let program = |path| std::os::unix::fs::MetadataExt::ino(&fs::metadata(path).unwrap());
    let running = program(format!("/proc/{monitor}/exe").into());
    assert_eq!(running, program(release().join("bin/runxc")));
}

#[test]
#[ignore = "long"]
fn a_container_is_listed_entered_paused_saved_and_deleted() {
    let (container, counter) = Counter::in_container(Container::busybox(), "lock");
    let container = on_release(container);
    let mut running = container.spawn();
    running.wait_for("ready");
    let container = container.runtime(Runtime::Runxc);
    assert_monitor_is_the_release_s(&container);
    let verb = |words: &[&str]| container.command(words).run().ok();

    let listed = container.cli().args(["list", "--format=json"]).run().json();
    assert_eq!(
        (&listed[0]["id"], &listed[0]["status"]),
        (&json!(container.id), &json!("running"))
    );
    assert_eq!(container.exec("pidof witness").ok(), "1");
    assert!(verb(&["ps"]).contains("witness lock"));
    verb(&["pause"]);
    let paused_at = counter.check();
    assert_eq!(
        (&*container.status(), counter.check()),
        ("paused", paused_at)
    );
    verb(&["resume"]);
    verb(&["checkpoint", "--leave-running"]);
    counter.assert_goes_on();
    verb(&["checkpoint"]);
    running.wait().exits_with(137);

    verb(&["restore", "--detach"]);
    counter.assert_goes_on();
    verb(&["delete", "--force"]);
    assert_eq!(container.status(), "absent");
}

#[test]
#[ignore = "long"]
fn a_forced_delete_keeps_its_stores() {
    let container = on_release(Container::busybox().program(&["witness", "store", "/mapped"]));
    container.rootfs.write("mapped", "....");
    let mut running = container.spawn();
    running.wait_for("ready");
    let container = container.runtime(Runtime::Runxc);
    let deleted = container.command(&["delete", "--force"]).run();
    assert_eq!((deleted.status, &*deleted.stderr), (0, ""));
    assert_eq!(fs::read(container.rootfs.join("mapped")).unwrap(), b"ssss");
}

#[test]
#[ignore = "long"]
fn a_pod_is_used_joined_and_deleted() {
    // A joiner tells the guest of this limit, which the release's does not understand.
    let first = on_release(Container::busybox().memory_mib(128).args(&["sleep", "1d"]));
    first.command(&["run", "--detach"]).run().ok();
    let network = format!("/proc/{}/ns/net", first.state()["pid"]);
    let [old, new] = [(); 2].map(|()| {
        let member = Container::busybox().args(&["sleep", "1d"]);
        member
            .namespace("network", &network)
            .sharing_state_with(&first)
    });
    let old = on_release(old);
    old.command(&["run", "--detach"]).run().ok();
    let [first, old] = [first, old].map(|member| member.runtime(Runtime::Runxc));
    assert_monitor_is_the_release_s(&first);

    new.command(&["run", "--detach"]).run().ok();
    let listed = first.cli().args(["list", "--quiet"]).run().ok();
    assert_eq!(listed, [&*first.id, &old.id, &new.id].join("\n"));
    let boot_id = |member: &Container| member.exec("cat /proc/sys/kernel/random/boot_id").ok();
    assert_eq!(
        [boot_id(&old), boot_id(&new)],
        [(); 2].map(|()| boot_id(&first))
    );
    old.command(&["pause"]).run().ok();
    assert_eq!(
        (&*old.status(), &*new.exec("echo awake").ok()),
        ("paused", "awake")
    );
    old.command(&["resume"]).run().ok();
    // As in the release.
    let saved = first.command(&["checkpoint"]).run();
    saved.fails_with("saving or moving a pod is not supported");

    let monitor = format!("/proc/{}/root", first.helper("runxc:monitor").unwrap());
    for (member, left) in [(&first, Some(&old)), (&old, Some(&new)), (&new, None)] {
        member.command(&["delete", "--force"]).run().ok();
        left.inspect(|left| assert_eq!(left.exec("echo alive").ok(), "alive"));
    }
    wait_until("the monitor to end", || fs::read_dir(&monitor).is_err());
}

#[test]
#[ignore = "long"]
fn migrations_go_both_ways() {
    let (container, counter) = Counter::in_container(Container::busybox(), "lock");
    let mut hosts = Hosts::around(on_release(container));
    let mut running = hosts.sides[0].spawn();
    running.wait_for("ready");
    let check = |hosts: &Hosts, side: usize| {
        counter.assert_goes_on();
        let mut ping = hosts.client.command("busybox");
        ping.args(["ping", "-c1", "-W200", Hosts::CONTAINER])
            .run()
            .ok();
        // The release's guest drives one queue pair, so no flow may be steered to another.
        for port in 1..=16 {
            let address = (Hosts::CONTAINER, port);
            let refusal = hosts.client.within(|| TcpStream::connect(address));
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
        assert_eq!(hosts.sides[side].exec("pidof witness").ok(), "1");
    };
    for side in [1, 0] {
        hosts.move_to(side, &[]);
        check(&hosts, side);
    }

    // This build sends a container whose monitor is the release's.
    assert_monitor_is_the_release_s(&hosts.sides[0]);
    hosts.sides = hosts.sides.map(|side| side.runtime(Runtime::Runxc));
    hosts.move_to(1, &[]);
    check(&hosts, 1);
}
