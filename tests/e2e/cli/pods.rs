//! Containers in one network namespace share a VM, which lasts as long as any of them.

use std::fs;
use std::process::Command;

use runxc_tests::{Container, Output, Run, wait_until};

/// Runs a command on `member`, with the state folder of `first`.
fn beside(first: &Container, member: &Container, words: &[&str]) -> Command {
    // This writes config.json.
    member.cli();
    let mut command = first.cli();
    command
        .current_dir(member.bundle())
        .args(words)
        .arg(&member.id);
    command
}

struct Member<'a>(&'a Container, Container);

impl Member<'_> {
    fn verb(&self, words: &[&str]) -> Output {
        beside(self.0, &self.1, words).run()
    }

    fn exec(&self, script: &str) -> String {
        beside(self.0, &self.1, &["exec"])
            .args(["sh", "-ec", script])
            .run()
            .ok()
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let _ = self.verb(&["delete", "--force"]);
    }
}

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
    };
    let network = ("network", "net");

    let apart = Member(&first, joining(&[("ipc", "ipc")]));
    apart
        .verb(&["create"])
        .fails_with("share the network namespace too");
    let other_mode = Member(
        &first,
        joining(&[network]).annotation("io.runxc.mode", "ring3"),
    );
    other_mode
        .verb(&["create"])
        .fails_with("started with ring0");

    let member = Member(&first, joining(&[network, ("ipc", "ipc")]));
    member.verb(&["run", "--detach"]).ok();
    assert_eq!(
        member.exec("wget -qO- 127.0.0.1; test ! -e /tmp/index.html"),
        "first"
    );
    let shared = "cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/ipc";
    assert_eq!(member.exec(shared), first.exec(shared).ok());

    first.command(&["pause"]).run().ok();
    assert_eq!(member.exec("echo awake"), "awake");
    first.kill("KILL");
    running.wait().exits_with(137);
    assert_eq!(member.exec("echo alone"), "alone");

    let procs = format!("/sys/fs/cgroup/{}/cgroup.procs", member.1.id);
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
    member.verb(&["delete", "--force"]).ok();
    wait_until("the monitor to end", || fs::read_dir(&jail).is_err());
}
