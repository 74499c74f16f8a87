//! Once the source has committed a move, nothing makes it run again by itself, and nothing at the
//! destination throws the container away.

use std::fs::File;
use std::io::Write;
use std::net::Shutdown;

use runxc_tests::{Container, Counter, Hosts, Run, Running, sh};

use super::failures::{Phase, Stopped, stop_at};

fn counting(verb: &str) -> (Hosts, Counter, Running) {
    let (container, counter) = Counter::in_container(Container::busybox(), verb);
    let hosts = Hosts::around(container);
    let mut running = hosts.sides[0].spawn();
    running.wait_for("ready");
    (hosts, counter, running)
}

/// The relay passes on every answer but `Running`, so the sender cannot be sure.
fn finish(mut stopped: Stopped) {
    let _ = stopped.receiver.wait();
    let _ = stopped.links[0].shutdown(Shutdown::Both);
    stopped.sender.wait().exits_with(3);
}

#[test]
fn a_network_that_goes_wrong_after_it_loses_nothing() {
    let (hosts, counter, _running) = counting("count");
    let mut stopped = stop_at(&hosts, 0, Phase::HandingOver);
    let proxy = hosts.sides[1].helper("runxc:stand-in").unwrap();
    // A VM cannot have an interface that does not carry Ethernet.
    let script = "nsenter -n -t $1 sh -ec 'ip tuntap add mode tun tun7
        ip address add 10.7.0.1/24 dev tun7; ip link set tun7 up'";
    sh(script).arg(proxy.to_string()).run().ok();
    stopped.onward.write_all(&stopped.held_back).unwrap();
    let received = stopped.receiver.wait();
    counter.assert_goes_on();
    assert!(
        received.status == 0 && received.stderr.contains("tun7"),
        "{received}"
    );
    finish(stopped);
    assert_eq!(hosts.statuses(), ["paused", "running"]);
    let mark = &hosts.sides[1].state()["annotations"]["io.runxc.received"];
    assert_eq!(mark, "true");
}

#[test]
fn a_hostname_that_the_guest_would_refuse_is_refused_before_it() {
    let (mut hosts, counter, _running) = counting("count");
    hosts.sides[1].config["hostname"] = "x".repeat(65).into();
    let mut receiver = hosts.receive(1);
    let socket = hosts.socket(1).metadata().unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&socket) & 0o777, 0o600);
    let to = format!("unix:{}", hosts.socket(1).display());
    let sent = hosts.migrate(0, &["send", "--to", &to]).run();
    counter.assert_goes_on();
    sent.fails_with("invalid hostname");
    receiver.wait().fails_with("invalid hostname");
    assert_eq!(hosts.statuses(), ["running", "absent"]);
}

#[test]
fn a_lock_that_is_taken_on_the_way_is_waited_for() {
    let (hosts, counter, _running) = counting("lock");
    let thief = File::open(&counter.0).unwrap();
    assert!(thief.try_lock().is_err());
    let mut stopped = stop_at(&hosts, 0, Phase::HandingOver);
    thief.try_lock().unwrap();
    let stopped_at = counter.check();
    stopped.onward.write_all(&stopped.held_back).unwrap();
    stopped.receiver.wait_for("/count\" cannot be taken");
    assert_eq!(counter.check(), stopped_at);
    thief.unlock().unwrap();
    counter.assert_goes_on();
    finish(stopped);

    // The same lock now keeps the source from running beside its copy.
    let resumed = hosts.sides[0].command(&["resume"]).run();
    resumed.fails_with("cannot be taken");
    assert_eq!(hosts.statuses(), ["paused", "running"]);
    hosts.sides[0].command(&["delete", "--force"]).run().ok();
    counter.assert_goes_on();
    assert!(thief.try_lock().is_err());
}
