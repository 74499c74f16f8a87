//! A fault after each step of a migration, on either side, and then what the sender's message advises.

use std::fs;
use std::path::PathBuf;

use runxc_tests::{Container, Counter, Hosts, Run, sh, wait_until};

use super::steps::{Blow, Traced};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Sender,
    Receiver,
}

struct Subject {
    hosts: Hosts,
    /// As each host has it.
    counters: [Counter; 2],
    /// The host on which the container runs, if it does.
    place: Option<usize>,
}

impl Subject {
    /// The hard case is a pod whose files must be copied.
    fn new(is_hard: bool) -> Self {
        let (container, _) = Counter::in_container(Container::busybox(), "lock");
        let mut hosts = Hosts::around(container);
        if is_hard {
            hosts = hosts
                .with_member(Container::busybox().args(&["sleep", "1d"]))
                .apart();
        }
        let root = |side: &Container| PathBuf::from(side.config["root"]["path"].as_str().unwrap());
        let counters = hosts
            .sides
            .each_ref()
            .map(|side| Counter(root(side).join("count")));
        Self {
            hosts,
            counters,
            place: None,
        }
    }

    /// For each container of the pod.
    fn verb(&self, host: usize, words: &[&str]) {
        for sides in [&self.hosts.sides].into_iter().chain(&self.hosts.members) {
            sides[host].command(words).run().ok();
        }
    }

    fn source(&mut self) -> usize {
        if self.place.is_none() {
            let namespace = &self.hosts.sides[0].config["linux"]["namespaces"];
            let namespace = namespace.as_array().unwrap().last().unwrap()["path"].as_str();
            let mut address = sh("nsenter --net=$1 ip address replace $2/24 dev eth0");
            address
                .args([namespace.unwrap(), Hosts::CONTAINER])
                .run()
                .ok();
            self.counters[0].reset();
            self.verb(0, &["run", "--detach"]);
            self.counters[0].assert_goes_on();
        }
        self.place.unwrap_or(0)
    }

    /// Returns the steps that the sender and the receiver got through.
    fn migrate(&mut self, fault: Option<(Side, usize, Blow)>) -> [Vec<String>; 2] {
        let source = self.source();
        let (hosts, destination) = (&self.hosts, 1 - source);
        let socket = hosts.socket(destination);
        let (link, _) = (
            format!("unix:{}", socket.display()),
            fs::remove_file(&socket),
        );
        let start = |side, host, words: &[&str]| {
            let mut command = hosts.migrate(host, words);
            // The end that is left waiting gives up soon.
            let is_silent = |(other, _, blow)| other != side && blow == Blow::Silence;
            command.arg(if fault.is_some_and(is_silent) {
                "--timeout=12s"
            } else {
                "--timeout=4m"
            });
            let step = fault.filter(|fault| fault.0 == side).map(|fault| fault.1);
            Traced::start(&command, step)
        };
        let mut receiver = start(Side::Receiver, destination, &["receive", "--from", &link]);
        wait_until("the receiver", || socket.exists());
        let mut sender = start(
            Side::Sender,
            source,
            &["send", "--downtime=1h", "--to", &link],
        );

        if let Some((side, _, blow)) = fault {
            let (victim, other, host) = match side {
                Side::Sender => (&mut sender, &mut receiver, source),
                Side::Receiver => (&mut receiver, &mut sender, destination),
            };
            assert!(victim.stops(), "{}{}", victim.wait(), other.wait());
            println!("{side:?}: {blow:?} after {:?}", victim.steps().last());
            if blow == Blow::Silence {
                let _ = other.wait();
            }
            victim.strike(blow, &hosts.sides[host]);
        }
        let (sent, received) = (sender.wait(), receiver.wait());
        let (statuses, steps) = (hosts.statuses(), [sender.steps(), receiver.steps()]);
        let evidence = format!("{statuses:?}\n{sent}{received}");
        let lost_vm = |side| fault.is_some_and(|fault| (fault.0, fault.2) == (side, Blow::KillVm));
        if steps[0].iter().any(|step| step == "move committed") {
            assert_ne!(statuses[source], "running", "{evidence}");
        } else {
            assert_ne!(statuses[destination], "running", "{evidence}");
        }
        match sent.status {
            0 => assert!(
                statuses[destination] == "running" || lost_vm(Side::Receiver),
                "{evidence}"
            ),
            1 => assert!(
                statuses[source] == "running" || lost_vm(Side::Sender),
                "{evidence}"
            ),
            status => assert!([3, 137].contains(&status), "{evidence}"),
        }

        self.place = self.settle(source, &statuses);
        match self.place {
            Some(host) => {
                self.counters[host].assert_goes_on();
                for sides in &self.hosts.members {
                    assert_eq!(sides[host].exec("pidof sleep").ok(), "1");
                    assert_eq!(sides[1 - host].status(), "absent");
                }
                assert_eq!(self.hosts.sides[host].exec("pidof witness").ok(), "1");
            }
            None => assert!(
                lost_vm(Side::Sender) || lost_vm(Side::Receiver),
                "{evidence}"
            ),
        }
        self.counters[self.place.unwrap_or(source)].check();
        steps
    }

    fn settle(&self, source: usize, statuses: &[String; 2]) -> Option<usize> {
        let destination = 1 - source;
        let has_moved = statuses[destination] != "absent"
            && self.hosts.sides[destination].state()["annotations"]["io.runxc.received"] == "true";
        let owner = if has_moved { destination } else { source };
        self.verb(1 - owner, &["delete", "--force"]);
        if self.hosts.sides[owner].helper("runxc:monitor").is_none() {
            self.verb(owner, &["delete", "--force"]);
            return None;
        }
        if statuses[owner] == "paused" {
            self.hosts.sides[owner].command(&["resume"]).run().ok();
        }
        Some(owner)
    }
}

fn after_each_step(blow: Blow, is_hard: bool) {
    let mut subject = Subject::new(is_hard);
    let counts = subject.migrate(None).map(|steps| steps.len());
    assert_eq!(counts, if is_hard { [14, 25] } else { [10, 15] });
    for (side, count) in [Side::Sender, Side::Receiver].into_iter().zip(counts) {
        for step in 1..=count {
            subject.migrate(Some((side, step, blow)));
        }
    }
}

#[test]
#[ignore = "long"]
fn errors() {
    after_each_step(Blow::Error, false);
}

#[test]
#[ignore = "long"]
fn errors_with_a_pod_and_its_files() {
    after_each_step(Blow::Error, true);
}

#[test]
#[ignore = "long"]
fn killed_commands() {
    after_each_step(Blow::KillCommand, false);
}

#[test]
#[ignore = "long"]
fn killed_commands_with_a_pod_and_its_files() {
    after_each_step(Blow::KillCommand, true);
}

#[test]
#[ignore = "long"]
fn killed_vms() {
    after_each_step(Blow::KillVm, false);
}

#[test]
#[ignore = "long"]
fn killed_vms_with_a_pod_and_its_files() {
    after_each_step(Blow::KillVm, true);
}

#[test]
#[ignore = "long"]
fn silences() {
    after_each_step(Blow::Silence, false);
}

#[test]
#[ignore = "long"]
fn silences_with_a_pod_and_its_files() {
    after_each_step(Blow::Silence, true);
}
