//! A relay between the two ends stops at one phase, and the test strikes there.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, io, thread};

use runxc_tests::{Container, Hosts, Run, Running, TIME_LIMIT, sh, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Offering,
    CopyingLive,
    CopyingStopped,
    /// The source has given the container up, and its word is on the way.
    HandingOver,
    /// The container runs at the destination, and that word is on the way.
    Confirming,
}
use Phase::*;

const PHASES: [Phase; 5] = [
    Offering,
    CopyingLive,
    CopyingStopped,
    HandingOver,
    Confirming,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Cut,
    KillSender,
    KillReceiver,
    KillSourceVm,
    KillDestinationVm,
}

fn frame(link: &mut UnixStream) -> Vec<u8> {
    let mut frame = vec![0; 5];
    link.read_exact(&mut frame).unwrap();
    let length = u32::from_le_bytes(frame[1..].try_into().unwrap());
    link.take(length.into()).read_to_end(&mut frame).unwrap();
    frame
}

/// Returns the frame that it has held back, and its way on.
fn relay_until(phase: Phase, sender: &UnixStream, receiver: &UnixStream) -> (Vec<u8>, UnixStream) {
    let copy = |link: &UnixStream| link.try_clone().unwrap();
    let (mut from, mut to) = (copy(receiver), copy(sender));
    let answers = thread::spawn(move || {
        let mut header = [0; 5];
        while from.read_exact(&mut header).is_ok() {
            let length = u32::from_le_bytes(header[1..].try_into().unwrap());
            let mut frame = header.to_vec();
            let _ = (&from).take(length.into()).read_to_end(&mut frame);
            if frame.ends_with(b"\"Running\"") || to.write_all(&frame).is_err() {
                return frame;
            }
        }
        Vec::new()
    });
    let (mut from, mut to, mut batches) = (copy(sender), copy(receiver), 0);
    loop {
        let frame = frame(&mut from);
        batches += u32::from(frame[0] == b'B');
        let is_go = frame[0] == b'M' && frame.ends_with(b"\"Go\"");
        match phase {
            Offering if batches == 1 => return (frame, to),
            CopyingLive | CopyingStopped if batches == 3 => return (frame, to),
            HandingOver if is_go => return (frame, to),
            _ => to.write_all(&frame).unwrap(),
        }
        if is_go {
            return (answers.join().unwrap(), from);
        }
    }
}

fn kill(process: &Running) {
    sh("kill -9 $1").arg(process.pid().to_string()).run().ok();
}

/// A migration that the relay has stopped at one phase.
pub struct Stopped {
    pub sender: Running,
    pub receiver: Running,
    /// To the sender, and to the receiver.
    pub links: [UnixStream; 2],
    pub held_back: Vec<u8>,
    pub onward: UnixStream,
}

pub fn stop_at(hosts: &Hosts, source: usize, phase: Phase) -> Stopped {
    let (destination, socket) = (1 - source, hosts.socket(source));
    let receiver = hosts.receive(destination);
    let _ = fs::remove_file(&socket);
    let relay = UnixListener::bind(&socket).unwrap();
    let to = format!("unix:{}", socket.display());
    let mut sender = hosts.migrate(source, &["send", "--timeout=4m", "--to", &to]);
    let sender = sender
        .args((phase == CopyingStopped).then_some("--stop-and-copy"))
        .start();
    let links = [
        relay.accept().unwrap().0,
        UnixStream::connect(hosts.socket(destination)).unwrap(),
    ];
    links[0].set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let (held_back, onward) = relay_until(phase, &links[0], &links[1]);
    Stopped {
        sender,
        receiver,
        links,
        held_back,
        onward,
    }
}

/// Returns the side on which the container then runs, if it does.
fn strike(hosts: &Hosts, source: usize, phase: Phase, blow: Blow) -> Option<usize> {
    println!("{blow:?} while {phase:?}");
    let destination = 1 - source;
    let Stopped {
        mut sender,
        mut receiver,
        links,
        held_back,
        mut onward,
    } = stop_at(hosts, source, phase);

    let kill_vm = |side: usize| {
        let mut kill = sh(r#"kill -9 $(grep -ls "/$1" /proc/[0-9]*/cgroup | cut -d/ -f3)"#);
        let _ = kill.arg(&hosts.sides[side].id).run();
    };
    match blow {
        Blow::Cut => {}
        Blow::KillSender => kill(&sender),
        Blow::KillReceiver => kill(&receiver),
        Blow::KillSourceVm => kill_vm(source),
        Blow::KillDestinationVm => kill_vm(destination),
    }
    if matches!(blow, Blow::KillSourceVm | Blow::KillDestinationVm) && phase != Confirming {
        // The link still works, so the two ends must find out by themselves.
        let _ = onward.write_all(&held_back);
        let (mut from, mut to) = (links[0].try_clone().unwrap(), onward);
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        });
        if phase == HandingOver {
            let _ = receiver.wait();
        } else {
            wait_until("one end to give up", || {
                sender.has_ended() || receiver.has_ended()
            });
        }
    }
    links
        .iter()
        .for_each(|link| drop(link.shutdown(Shutdown::Both)));
    let (sent, _) = (sender.wait(), receiver.wait());
    assert_ne!(sent.status, 0, "{sent}");
    settle(
        hosts,
        source,
        sent.status == 3 || blow == Blow::KillSender,
        phase,
        blow,
    )
}

/// Does what the sender's message advises.
fn settle(
    hosts: &Hosts,
    source: usize,
    may_pause: bool,
    phase: Phase,
    blow: Blow,
) -> Option<usize> {
    let (destination, statuses) = (1 - source, hosts.statuses());
    let delete = |side: usize| hosts.sides[side].command(&["delete", "--force"]).run().ok();
    let has_arrived = match blow {
        Blow::KillDestinationVm => false,
        Blow::KillSourceVm => matches!(phase, HandingOver | Confirming),
        _ => phase == Confirming,
    };
    assert_eq!(
        statuses[destination] == "running",
        has_arrived,
        "{statuses:?}"
    );
    match statuses[source].as_str() {
        "running" => assert!(!matches!(phase, HandingOver | Confirming), "{statuses:?}"),
        "paused" => assert!(may_pause && matches!(phase, HandingOver | Confirming)),
        _ => assert_eq!(blow, Blow::KillSourceVm, "{statuses:?}"),
    }
    delete(if has_arrived { source } else { destination });
    match statuses[source].as_str() {
        _ if has_arrived => return Some(destination),
        "paused" => drop(hosts.sides[source].command(&["resume"]).run().ok()),
        "running" => {}
        _ => {
            delete(source);
            return None;
        }
    }
    Some(source)
}

fn at_each_phase(blow: Blow) {
    let idler = Container::busybox().sh("echo up; exec sleep 1d");
    let (hosts, mut place, mut outputs) = (Hosts::around(idler), None, Vec::new());
    for phase in PHASES {
        let source = place.unwrap_or_else(|| {
            outputs.push_mut(hosts.sides[0].spawn()).wait_for("up");
            0
        });
        let write = format!("echo {phase:?} >/dev/shm/note");
        hosts.sides[source].exec(&write).ok();
        place = strike(&hosts, source, phase, blow);
        if let Some(side) = place {
            assert_eq!(
                hosts.sides[side].exec("cat /dev/shm/note").ok(),
                format!("{phase:?}")
            );
        }
    }
}

#[test]
fn a_cut_link_leaves_one_copy() {
    at_each_phase(Blow::Cut);
}

#[test]
#[ignore = "long"]
fn a_killed_command_leaves_one_copy() {
    at_each_phase(Blow::KillSender);
    at_each_phase(Blow::KillReceiver);
}

#[test]
#[ignore = "long"]
fn a_killed_vm_leaves_at_most_one_copy() {
    at_each_phase(Blow::KillSourceVm);
    at_each_phase(Blow::KillDestinationVm);
}
