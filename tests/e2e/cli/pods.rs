//! Containers in one network namespace share a VM, which lasts as long as any of them.

use std::fs;

use runxc_tests::{Container, HeldThread, Run, signal, thread_of, wait_until};
use rustix::process::Signal;

#[test]
fn members_join_and_outlive_the_first() {
    let first = Container::busybox()
        .sh("echo first >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo up; sleep 999");
    let mut running = first.spawn();
    running.wait_for("up");
    let pid = first.state()["pid"].clone();
    let joining = |kinds: &[(&str, &str)]| {
        let join = |member: Container, (kind, file): &(&str, &str)| {
            member.namespace(kind, format!("/proc/{pid}/ns/{file}"))
        };
        kinds
            .iter()
            .fold(Container::busybox().args(&["sleep", "998"]), join)
            .sharing_state_with(&first)
    };
    let network = ("network", "net");

    let apart = joining(&[("ipc", "ipc")]);
    apart
        .command(&["create"])
        .run()
        .fails_with("share the network namespace too");
    let other_mode = joining(&[network]).annotation("io.runxc.mode", "ring3");
    other_mode
        .command(&["create"])
        .run()
        .fails_with("started with ring0");

    let member = joining(&[network, ("ipc", "ipc")]);
    member.command(&["run", "--detach"]).run().ok();
    assert_eq!(
        member
            .exec("wget -qO- 127.0.0.1; test ! -e /tmp/index.html")
            .ok(),
        "first"
    );
    let shared = "cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/ipc";
    assert_eq!(member.exec(shared).ok(), first.exec(shared).ok());

    first.command(&["pause"]).run().ok();
    assert_eq!(member.exec("echo awake").ok(), "awake");
    first.kill("KILL");
    running.wait().exits_with(137);
    assert_eq!(member.exec("echo alone").ok(), "alone");

    let procs = format!("/sys/fs/cgroup/{}/cgroup.procs", member.id);
    let is_monitor = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "runxc:monitor\n")
    };
    let procs = fs::read_to_string(procs).unwrap();
    let monitor = procs
        .lines()
        .find(is_monitor)
        .expect("the member is charged for the VM");
    let jail = format!("/proc/{monitor}/root");
    assert_eq!(
        fs::read_dir(&jail).unwrap().count(),
        1,
        "the first one's files are gone"
    );
    member.command(&["delete", "--force"]).run().ok();
    wait_until("the monitor to end", || fs::read_dir(&jail).is_err());
}

/// A large VM that the OOM killer has chosen is in this state until its memory is free.
#[test]
fn a_member_can_be_deleted_while_the_vm_dies() {
    let first = Container::busybox().sh("echo up; sleep 999");
    let mut running = first.spawn();
    running.wait_for("up");
    let proxy = first.state()["pid"].as_u64().unwrap() as u32;
    let network = format!("/proc/{proxy}/ns/net");
    let member = Container::busybox().args(&["true"]);
    let member = (member.namespace("network", network)).sharing_state_with(&first);
    member.command(&["run", "--detach"]).run().ok();
    wait_until("the member to end", || member.status() == "stopped");

    let monitor = first.helper("runxc:monitor").unwrap();
    let held = [thread_of(monitor, "devices"), proxy].map(HeldThread::new);
    signal(monitor, Signal::KILL);
    wait_until("the monitor to leave its jail", || {
        fs::read_link(format!("/proc/{monitor}/ns/mnt")).is_err()
    });

    let mut delete = member.command(&["delete"]).start();
    let wchan = format!("/proc/{}/wchan", delete.pid());
    wait_until("delete to wait for the monitor", || {
        delete.has_ended() || fs::read_to_string(&wchan).is_ok_and(|it| it.contains("poll"))
    });
    drop(held);
    delete.wait().ok();
    running.wait().exits_with(137);
}
