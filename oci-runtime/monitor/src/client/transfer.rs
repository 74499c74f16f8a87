//! The commands that save a VM, or fill a blank one.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use runxc_error::{Context, Result};
use runxc_ipc::messages::monitor::{Answer, Command, Features, Step};
use runxc_sys::trace;
use runxc_vmm::{Progress, SnapshotWriter, WorkingSet};

use super::{Client, nonsense};
use crate::PageBuffer;

impl Client {
    fn step(&self, step: Step, buffer: Option<&PageBuffer>) -> Result<Answer> {
        let command = Command::Transfer(step);
        Ok(self.command(&command, buffer.map(PageBuffer::as_fd))?.0)
    }

    /// Writes a snapshot to an empty file. The VM stays paused until this connection closes.
    pub fn save(&self, file: &File, ram: u64, label: Vec<u8>) -> Result<()> {
        let (writer, features) = (SnapshotWriter::new(file, ram, label)?, self.features()?);
        self.export(false, true, false)?;
        self.write_out(writer, features, ram)
    }

    /// The same for a layer above the lowest `kept` of a clone's own.
    pub fn save_layer(&self, file: &File, ram: u64, label: Vec<u8>, kept: usize) -> Result<()> {
        let writer = SnapshotWriter::of_layer(file, ram, label)?;
        self.step(Step::ExportLayer { kept }, None)?;
        self.write_out(writer, self.features()?, ram)
    }

    /// For a clone that has just saved it. The monitor could open the file again, so it must be on a
    /// read-only mount.
    pub fn adopt_layer(&self, file: &File) -> Result<()> {
        let command = Command::Transfer(Step::AdoptLayer);
        self.command(&command, Some(file.as_fd())).map(drop)
    }

    pub fn add_layer(&self, file: &File) -> Result<()> {
        let command = Command::Transfer(Step::AddLayer);
        self.command(&command, Some(file.as_fd())).map(drop)
    }

    fn write_out(&self, mut writer: SnapshotWriter, features: Features, ram: u64) -> Result<()> {
        trace::step("VM paused");
        let (buffer, mut batch) = (
            PageBuffer::new().context("cannot make a buffer")?,
            Vec::new(),
        );
        // Otherwise the pages come in the batches, which takes more copies.
        if features.contains(Features::COLLECT_PAGES) {
            self.save_pages(&buffer, &mut writer, ram)?;
        }
        // An honest monitor needs far fewer.
        for _ in 0..ram >> 16 {
            self.collect(&buffer, &mut batch)?;
            if writer.accept(&batch)? {
                return Ok(());
            }
        }
        Err(nonsense())
    }

    /// Each page is copied twice: from the guest to the buffer, and from there to the file.
    fn save_pages(&self, buffer: &PageBuffer, writer: &mut SnapshotWriter, ram: u64) -> Result<()> {
        let pages = buffer.map().context("cannot map a buffer")?;
        for _ in 0..ram >> 16 {
            let Answer::Pages { runs, left } = self.step(Step::CollectPages, Some(buffer))? else {
                break;
            };
            writer.accept_pages(&runs, &pages)?;
            if left == 0 {
                return Ok(());
            }
        }
        Err(nonsense())
    }

    /// `sections` says whether the reader of the batches knows format 2, and `deltas` whether it
    /// takes parts of pages.
    pub fn export(&self, live: bool, sections: bool, deltas: bool) -> Result<()> {
        self.step(
            Step::Export {
                live,
                sections,
                deltas,
            },
            None,
        )
        .map(drop)
    }

    pub fn collect(&self, buffer: &PageBuffer, batch: &mut Vec<u8>) -> Result<Progress> {
        let Answer::Batch {
            len,
            left,
            is_complete,
        } = self.step(Step::Collect, Some(buffer))?
        else {
            return Err(nonsense());
        };
        buffer.take(len, batch).context("cannot take a batch")?;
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
    pub fn deliver(&self, buffer: &PageBuffer, batch: &[u8]) -> Result<bool> {
        buffer.put(batch).context("cannot pass a batch on")?;
        let answer = self.step(Step::Deliver { len: batch.len() }, Some(buffer))?;
        Ok(matches!(answer, Answer::Last))
    }

    pub fn load(&self) -> Result<()> {
        self.step(Step::Load, None).map(drop)
    }

    /// For a clone that this program has started.
    pub fn working_set(&self) -> Result<WorkingSet> {
        self.pages(&Command::WorkingSet)
    }

    /// Between [`load`](Self::load) and [`resume`](Self::resume).
    pub fn trace_reads(&self) -> Result<()> {
        self.step(Step::TraceReads, None).map(drop)
    }

    pub fn read_set(&self) -> Result<WorkingSet> {
        self.pages(&Command::ReadSet)
    }

    fn pages(&self, command: &Command) -> Result<WorkingSet> {
        match self.command(command, None)?.0 {
            Answer::WorkingSet(runs) => Ok(WorkingSet(runs)),
            _ => Err(nonsense()),
        }
    }

    /// Ends a VM that lives on elsewhere. False if the monitor is too old for that.
    pub fn retire(&self) -> Result<bool> {
        let is_known = self.features()?.contains(Features::RETIRE);
        if is_known {
            self.command(&Command::Retire, None)?;
        }
        Ok(is_known)
    }

    pub fn resume(&self) -> Result<()> {
        self.step(Step::Resume, None).map(drop)
    }
}
