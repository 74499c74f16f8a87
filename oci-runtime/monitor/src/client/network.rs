//! Gives the VM its taps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use runxc_error::Result;
use runxc_ipc::messages::monitor::{Answer, Command, Features};

use super::{Client, TIME_LIMIT, nonsense};

impl Client {
    pub fn plug(&self, tap: BorrowedFd, mac: [u8; 6]) -> Result<u8> {
        match self.command(&Command::Plug { mac }, Some(tap))? {
            (Answer::Slot(slot), _) => Ok(slot),
            _ => Err(nonsense()),
        }
    }

    pub fn unplug(&self, slot: u8) -> Result<()> {
        self.command(&Command::Unplug { slot }, None).map(drop)
    }

    /// An older monitor has one thread for frames and exit statuses, so nothing overtakes there.
    pub fn flush_frames(&self) -> Result<()> {
        if self.features()?.contains(Features::QUEUE_PAIRS) {
            self.command(&Command::FlushFrames, None)?;
        }
        Ok(())
    }

    fn queue_pairs(&self) -> Result<u8> {
        if !self.features()?.contains(Features::QUEUE_PAIRS) {
            return Ok(1);
        }
        match self.command(&Command::QueuePairs, None)?.0 {
            Answer::Count(count @ 1..=runxc_vmm::MAX_QUEUE_PAIRS) => Ok(count),
            _ => Err(nonsense()),
        }
    }
}

impl runxc_network::Vm for Client {
    fn plug(&self, tap: OwnedFd, mac: [u8; 6]) -> io::Result<u8> {
        Client::plug(self, tap.as_fd(), mac).map_err(io::Error::other)
    }

    fn queue_pairs(&self) -> io::Result<u8> {
        Client::queue_pairs(self).map_err(io::Error::other)
    }

    fn plug_queue(&self, slot: u8, queue: OwnedFd) -> io::Result<()> {
        let answer = self.command(&Command::PlugQueue { slot }, Some(queue.as_fd()));
        answer.map(drop).map_err(io::Error::other)
    }

    fn unplug(&self, slot: u8) -> io::Result<()> {
        Client::unplug(self, slot).map_err(io::Error::other)
    }

    fn connect(&self) -> io::Result<UnixStream> {
        self.guest(TIME_LIMIT).map_err(io::Error::other)
    }
}
