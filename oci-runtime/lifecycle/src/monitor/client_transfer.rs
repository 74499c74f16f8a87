//! The other end of [`Transfers`](super::transfer::Transfers).

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use runxc_protocol::{Request, Task};
use runxc_vmm::{Progress, SnapshotWriter};

use super::client::nonsense;
use super::transfer::Step;
use super::{Answer, Client, Command, Patience, TIME_LIMIT, Tray, call};
use crate::error::{Context, Result};
use crate::trace;

impl Client {
    fn step(&self, step: Step, tray: Option<&Tray>) -> Result<Answer> {
        let command = Command::Transfer(step);
        Ok(self.command(&command, tray.map(Tray::as_fd))?.0)
    }

    /// Holds a container still until the result is dropped, with all that it has stored on the host.
    /// The guest thaws what `freeze` freezes, so a paused container must be left alone.
    pub fn suspend(&self, id: String, freeze: bool) -> Result<UnixStream> {
        let mut connection = self.guest(TIME_LIMIT)?;
        call(&mut connection, &Request::Suspend { id, freeze })?;
        trace::step("container suspended");
        self.perform(&Task::WriteBack, Patience::AMPLE)?;
        trace::step("files written back");
        Ok(connection)
    }

    /// Writes a snapshot to an empty file. The VM stays paused until this connection closes.
    pub fn save(&self, file: &File, ram: u64, label: Vec<u8>) -> Result<()> {
        let tray = Tray::new().context("cannot make a buffer")?;
        let (mut writer, mut batch) = (SnapshotWriter::new(file, ram, label)?, Vec::new());
        self.export(false)?;
        trace::step("VM paused");
        // An honest monitor needs far fewer.
        for _ in 0..ram >> 16 {
            self.collect(&tray, &mut batch)?;
            if writer.accept(&batch)? {
                return Ok(());
            }
        }
        Err(nonsense())
    }

    pub fn export(&self, live: bool) -> Result<()> {
        self.step(Step::Export { live }, None).map(drop)
    }

    pub fn collect(&self, tray: &Tray, batch: &mut Vec<u8>) -> Result<Progress> {
        let Answer::Batch {
            len,
            left,
            is_complete,
        } = self.step(Step::Collect, Some(tray))?
        else {
            return Err(nonsense());
        };
        tray.take(len, batch).context("cannot take a batch")?;
        Ok(Progress { left, is_complete })
    }

    /// Returns the size of the next pass. For the last, the VM is paused.
    pub fn rescan(&self, last: bool) -> Result<u64> {
        match self.step(Step::Rescan { last }, None)? {
            Answer::Pending(bytes) => Ok(bytes),
            _ => Err(nonsense()),
        }
    }

    pub fn stall(&self, time: Duration) -> Result<()> {
        self.command(&Command::Stall(time), None).map(drop)
    }

    pub fn commit(&self) -> Result<()> {
        self.step(Step::Commit, None).map(drop)
    }

    /// Returns whether that batch was the last.
    pub fn deliver(&self, tray: &Tray, batch: &[u8]) -> Result<bool> {
        tray.put(batch).context("cannot pass a batch on")?;
        let answer = self.step(Step::Deliver { len: batch.len() }, Some(tray))?;
        Ok(matches!(answer, Answer::Last))
    }

    pub fn load(&self) -> Result<()> {
        self.step(Step::Load, None).map(drop)
    }

    pub fn retire(&self) -> Result<()> {
        self.command(&Command::Retire, None).map(drop)
    }

    pub fn resume(&self) -> Result<()> {
        self.step(Step::Resume, None).map(drop)
    }
}
