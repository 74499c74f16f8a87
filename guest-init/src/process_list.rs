//! Describes a container's processes as the container sees them.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use runxc_protocol::{Bytes, Message, ProcessInfo, Reply};

const MAX_COMMAND: usize = 512;
/// More than the numbers of one entry take when encoded.
const ENTRY_OVERHEAD: usize = 48;
/// /proc counts time in `USER_HZ`.
const TICK: Duration = Duration::from_millis(10);

/// Takes IDs outside the container. Processes that have ended are left out.
pub fn describe(pids: &[i32]) -> Vec<ProcessInfo> {
    // Commands are cut shorter when there are too many for one reply.
    let most = Reply::MAX_LEN / ENTRY_OVERHEAD;
    let room = (Reply::MAX_LEN / pids.len().max(1)).saturating_sub(ENTRY_OVERHEAD);
    let entry = |&pid| Some((pid as u32, read(pid, room.min(MAX_COMMAND))?));
    let found: BTreeMap<_, _> = pids.iter().take(most).filter_map(entry).collect();
    let with_inner_parent = |process: &ProcessInfo| ProcessInfo {
        parent: found.get(&process.parent).map_or(0, |parent| parent.pid),
        ..process.clone()
    };
    found.values().map(with_inner_parent).collect()
}

/// The parent is given by its ID outside the container.
fn read(pid: i32, room: usize) -> Option<ProcessInfo> {
    let file = |name| fs::read(format!("/proc/{pid}/{name}")).ok();
    let status = String::from_utf8_lossy(&file("status")?).into_owned();
    let line = |key| status.lines().find_map(|line| line.strip_prefix(key));
    let column = |key, n| line(key)?.split_whitespace().nth(n)?.parse().ok();

    let mut command = file("cmdline")?;
    command.pop_if(|last| *last == 0);
    if command.is_empty() {
        command = format!("[{}]", line("Name:")?.trim()).into();
    }
    let spaced = command
        .iter()
        .take(room)
        .map(|&b| if b == 0 { b' ' } else { b });
    Some(ProcessInfo {
        pid: column("NSpid:", 1)?,
        parent: column("PPid:", 0)?,
        uid: column("Uid:", 1)?,
        cpu_time: cpu_time(&String::from_utf8_lossy(&file("stat")?))?,
        command: Bytes::from(spaced.collect::<Vec<_>>()),
    })
}

fn cpu_time(stat: &str) -> Option<Duration> {
    // utime and stime are the 12th and 13th fields after the name.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    let mut next = || TICK.checked_mul(fields.next()?.parse().ok()?);
    Some(next()? + next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_shift_the_fields() {
        let stat = "7 (a) b 9) S 1 7 7 0 -1 4194560 90 0 0 0 120 30 0 0 20 0 1";
        assert_eq!(cpu_time(stat), Some(Duration::from_millis(1500)));
    }
}
