//! The monitor's main thread: it answers runxc's other processes until none holds the VM.

mod transfer;

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};

use runxc_error::{Error, Result};
use runxc_ipc::channel::{Channel, Listener};
use runxc_ipc::messages::monitor::{Answer, Command, Features};
use runxc_sys::{BACK_OFF, fork};
use runxc_vmm::seccomp::{self, Rule, allow};
use runxc_vmm::{Disk, Exit, NIC_SLOTS, Nic, Vm};
use rustix::event::{PollFd, PollFlags, poll};

pub use self::transfer::{Hints, Transfers};

/// Beyond what any thread needs, and what the VM's methods do.
const SYSTEM_CALLS: &[Rule] = &[
    allow(libc::SYS_accept4),
    allow(libc::SYS_ppoll),
    allow(libc::SYS_recvmsg),
    allow(libc::SYS_sendmsg),
    // To a page buffer.
    allow(libc::SYS_pwrite64),
];

/// How much of the kernel's log goes with the news that the VM has ended.
const LOG_LINES: usize = 45;
const LOG_LINE_CHARS: usize = 160;

pub fn system_calls() -> Vec<Rule> {
    [seccomp::COMMON, seccomp::CONTROL, SYSTEM_CALLS].concat()
}

struct Peer {
    channel: Channel,
    holds: bool,
    serial: u64,
}

struct Server<'a> {
    vm: &'a Vm,
    transfers: Transfers<'a>,
    peers: Vec<Peer>,
    plugged: [bool; NIC_SLOTS as usize],
    /// Each slot, with the peer that has filled it.
    disks: Vec<(u8, u64)>,
    is_retired: bool,
}

pub fn serve<'a>(
    vm: &'a Vm,
    transfers: Transfers<'a>,
    listener: Option<&Listener>,
    first_holder: Channel,
) -> u8 {
    let peers = vec![Peer {
        channel: first_holder,
        holds: true,
        serial: 0,
    }];
    let mut server = Server {
        vm,
        transfers,
        peers,
        plugged: Default::default(),
        disks: Vec::new(),
        is_retired: false,
    };
    let mut serial = 0;
    while server.is_held() {
        let peers = server.peers.iter().map(|peer| peer.channel.as_fd());
        let all = peers
            .chain(listener.map(Listener::as_fd))
            .chain([vm.exit_fd()]);
        let mut watched: Vec<_> = all
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        if poll(&mut watched, None).is_err() {
            std::thread::park_timeout(BACK_OFF);
            continue;
        }
        let mut ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready.pop() == Some(true) {
            server.tell_all(&Answer::Ended(describe(&vm.wait())));
            return fork::FAILED;
        }
        if let Some(listener) = listener
            && ready.pop() == Some(true)
        {
            serial += 1;
            match listener.accept() {
                Ok(channel) => server.peers.push(Peer {
                    channel,
                    holds: false,
                    serial,
                }),
                // The caller is still in the queue, so the next poll returns at once.
                Err(_) => std::thread::park_timeout(BACK_OFF),
            }
        }
        for index in (0..ready.len()).rev().filter(|&index| ready[index]) {
            // Nobody may join a VM that was declared to be ending.
            if server.is_held() && server.answer(index).is_err() {
                let lost = server.peers.remove(index).serial;
                server.transfers.lose(lost);
                let disks = server.disks.extract_if(.., |(_, peer)| *peer == lost);
                disks.for_each(|(slot, _)| vm.detach_disk(slot));
            }
        }
    }
    vm.flush_writes();
    if server.is_retired {
        server.tell_all(&Answer::Retired);
    }
    0
}

impl Server<'_> {
    fn is_held(&self) -> bool {
        !self.is_retired && self.peers.iter().any(|peer| peer.holds)
    }

    fn tell_all(&self, news: &Answer) {
        for peer in &self.peers {
            // One that has gone needs no news.
            let _ = peer.channel.send(news);
        }
    }

    fn answer(&mut self, index: usize) -> std::io::Result<()> {
        let channel = &self.peers[index].channel;
        let (command, fd) = match channel.receive_with() {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                return channel.send(&Answer::Unsupported);
            }
            received => received?,
        };
        let mut connection = None;
        let stderr = matches!(command, Command::Hold).then(rustix::stdio::stderr);
        let answer = match command {
            Command::Hello { .. } => Ok(Answer::Hello {
                features: Features::all().bits(),
            }),
            Command::Hold if self.transfers.is_leaving() => {
                Err(Error::Failed("the VM is being saved or moved".into()))
            }
            Command::Hold | Command::Release => {
                self.peers[index].holds = matches!(command, Command::Hold);
                Ok(if self.is_held() {
                    Answer::Done
                } else {
                    Answer::Last
                })
            }
            Command::Connect => self
                .vm
                .connect(runxc_protocol::PORT)
                .map_err(Error::flatten)
                .map(|stream| {
                    connection = Some(stream);
                    Answer::Done
                }),
            Command::Plug { mac } => self.plug(fd, mac),
            Command::QueuePairs => Ok(Answer::Count(self.vm.queue_pairs())),
            Command::PlugQueue { slot } => self.plug_queue(fd, slot),
            Command::FlushFrames => {
                self.vm.flush_frames();
                Ok(Answer::Done)
            }
            Command::Unplug { slot } => self.unplug(slot),
            Command::PlugDisk {
                size,
                block_size,
                is_read_only,
            } => {
                let disk = fd.map(|file| Disk::new(file.into(), size, block_size, is_read_only));
                self.plug_disk(disk, self.peers[index].serial)
            }
            Command::Stall(time) => {
                self.vm.stall(time);
                Ok(Answer::Done)
            }
            Command::Transfer(step) => self.transfers.take(step, fd, self.peers[index].serial),
            Command::ClockLag => Ok(Answer::Microseconds(self.vm.clock_lag_us())),
            Command::WorkingSet => (self.vm.working_set())
                .map(|set| Answer::WorkingSet(set.0))
                .map_err(Error::from),
            Command::ReadSet => (self.vm.read_set())
                .map(|set| Answer::WorkingSet(set.0))
                .map_err(Error::from),
            Command::LostChanges => Ok(Answer::Messages(self.vm.take_lost_changes())),
            Command::Retire => {
                self.is_retired = true;
                Ok(Answer::Done)
            }
        };
        let answer = answer.unwrap_or_else(|error| Answer::Failed(error.to_string()));
        self.peers[index]
            .channel
            .send_with(&answer, connection.as_ref().map(AsFd::as_fd).or(stderr))
    }

    fn plug(&mut self, tap: Option<OwnedFd>, mac: [u8; 6]) -> Result<Answer> {
        let tap = arrived(tap)?;
        let slot = self.plugged.iter().position(|used| !used);
        let slot =
            slot.ok_or_else(|| Error::Failed(format!("a VM has at most {NIC_SLOTS} interfaces")))?;
        let nic = Nic { tap, mac };
        self.vm
            .attach_nic(slot as u8, nic)
            .map_err(Error::flatten)?;
        self.plugged[slot] = true;
        Ok(Answer::Slot(slot as u8))
    }

    fn plug_queue(&self, tap: Option<OwnedFd>, slot: u8) -> Result<Answer> {
        let attached = self.vm.attach_tap_queue(slot, arrived(tap)?);
        attached.map(|()| Answer::Done).map_err(Error::flatten)
    }

    fn plug_disk(&mut self, disk: Option<Disk>, peer: u64) -> Result<Answer> {
        let disk = disk.ok_or_else(|| Error::Failed("the disk did not arrive".into()))?;
        if self.transfers.is_leaving() {
            return Err(Error::Failed("the VM is being saved or moved".into()));
        }
        let slot = self.vm.attach_disk(disk)?;
        self.disks.push((slot, peer));
        Ok(Answer::Slot(slot))
    }

    fn unplug(&mut self, slot: u8) -> Result<Answer> {
        self.vm.detach_nic(slot).map_err(Error::flatten)?;
        if let Some(used) = self.plugged.get_mut(usize::from(slot)) {
            *used = false;
        }
        Ok(Answer::Done)
    }
}

fn arrived(tap: Option<OwnedFd>) -> Result<File> {
    tap.map(File::from)
        .ok_or_else(|| Error::Failed("the tap did not arrive".into()))
}

fn describe(exit: &Exit) -> String {
    let mut text = format!("the VM ended: {}", exit.reason);
    let lines: Vec<_> = exit.kernel_log.lines().collect();
    for line in &lines[lines.len().saturating_sub(LOG_LINES)..] {
        text.push_str("\n  guest: ");
        text.extend(line.chars().take(LOG_LINE_CHARS));
    }
    text
}

#[test]
fn the_documented_size_is_true() {
    let calls: std::collections::BTreeSet<_> = system_calls().iter().map(|r| r.call).collect();
    let row = format!("| main | {} |", calls.len());
    assert!(include_str!("../../../../docs/security.md").contains(&row));
}
