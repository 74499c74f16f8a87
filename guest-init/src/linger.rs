//! Gives TCP the time to deliver what a container wrote before it ended.
//!
//! Under runc the host's kernel goes on sending that. Here the kernel ends with the container.

use std::time::{Duration, Instant};
use std::{fs, thread};

/// How long a peer may take nothing. It allows for three retransmissions on a local link.
const STALL_LIMIT: Duration = Duration::from_secs(2);
/// Less than engines wait for a container to stop.
const LIMIT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub fn wait_for_closed_sockets() {
    let start = Instant::now();
    let (mut left, mut progress, mut pause) = (unacknowledged(), start, FIRST_PAUSE);
    while left > 0 && progress.elapsed() < STALL_LIMIT && start.elapsed() < LIMIT {
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
        if std::mem::replace(&mut left, unacknowledged()) != left {
            progress = Instant::now();
        }
    }
}

fn unacknowledged() -> u64 {
    // A kernel without IPv6 lacks its table.
    let read = |name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    // The tables cost a walk of every hash bucket.
    if read("sockstat").contains(" orphan 0 ") {
        return 0;
    }
    let tables = read("tcp") + &read("tcp6");
    tables.lines().filter_map(queued_by_orphan).sum()
}

/// Takes a line of /proc/net/tcp. A socket that nobody has open has no inode.
fn queued_by_orphan(line: &str) -> Option<u64> {
    let mut fields = line.split_whitespace();
    let (queues, inode) = (fields.nth(4)?, fields.nth(4)?);
    let queued = u64::from_str_radix(queues.split_once(':')?.0, 16).ok()?;
    (inode == "0").then_some(queued)
}

#[test]
fn only_a_closed_socket_s_send_queue_counts() {
    let line = |inode| {
        format!("0: 0200000A:A1B2 0100000A:0007 04 00003E81:00000005 04:14 0 0 0 {inode} 1 0")
    };
    assert_eq!(queued_by_orphan(&line(0)), Some(16001));
    assert_eq!(queued_by_orphan(&line(77)), None);
}
