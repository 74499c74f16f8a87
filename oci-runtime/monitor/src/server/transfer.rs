//! The monitor's part in saving a VM, or in filling a blank one.

use std::os::fd::OwnedFd;

use runxc_error::{Context, Error, Result};
use runxc_ipc::messages::monitor::{Answer, Step};
use runxc_vmm::{Export, Import, Snapshot, Vm, WorkingSet, seccomp};

use crate::PageBuffer;

pub struct Transfers<'a> {
    vm: &'a Vm,
    state: State,
    layers: Vec<Snapshot>,
    batch: Vec<u8>,
}

/// The pages that a clone is likely to use.
pub struct Hints {
    pub written: WorkingSet,
    pub read: WorkingSet,
}

enum State {
    /// In these two the guest has never run, and this thread is not confined.
    Blank(Import, Option<Box<(Snapshot, Hints)>>),
    Filled,
    Running,
    /// With the connection that began it.
    Exporting(Box<Export>, u64),
    /// Ending the export makes KVM rework all of the memory, which must not add to the downtime.
    Committed(#[expect(dead_code, reason = "it is only kept")] Box<Export>),
}

impl<'a> Transfers<'a> {
    pub fn blank(vm: &'a Vm, snapshot: Option<(Snapshot, Hints)>) -> Self {
        Self {
            vm,
            state: State::Blank(vm.import(), snapshot.map(Box::new)),
            layers: Vec::new(),
            batch: Vec::new(),
        }
    }

    /// Fills the VM from its snapshot, if it has one, and closes that. Through an open descriptor,
    /// the file threads could open it again for writing.
    pub fn load(&mut self) -> Result<()> {
        if let State::Blank(_, Some(contents)) = &self.state {
            let (snapshot, hints) = &**contents;
            self.vm
                .load_layers(snapshot, &std::mem::take(&mut self.layers))?;
            self.vm.prefault(&hints.written, &hints.read);
            self.state = State::Filled;
        }
        Ok(())
    }

    /// Confines the calling thread, and only then lets the guest run.
    pub fn run_guest(&mut self) -> Result<()> {
        self.vm.take_locks()?;
        seccomp::confine(&super::system_calls())?;
        self.run_on();
        Ok(())
    }

    fn run_on(&mut self) {
        (self.state, self.batch) = (State::Running, Vec::new());
        self.vm.resume();
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.state, State::Exporting(..) | State::Committed(_))
    }

    pub fn lose(&mut self, peer: u64) {
        if matches!(self.state, State::Exporting(_, owner) if owner == peer) {
            self.run_on();
        }
    }

    pub fn take(&mut self, step: Step, fd: Option<OwnedFd>, peer: u64) -> Result<Answer> {
        match (step, &mut self.state, fd.map(PageBuffer::from)) {
            (
                Step::Export {
                    live,
                    sections,
                    deltas,
                },
                State::Running,
                _,
            ) => {
                let export = match live {
                    true => self.vm.export_live(),
                    false => self.vm.export(),
                };
                let mut export = export.inspect_err(|_| self.vm.resume())?;
                if deltas {
                    export.use_deltas();
                }
                if !sections {
                    export.use_format_1();
                }
                self.state = State::Exporting(Box::new(export), peer);
            }
            (Step::ExportLayer { kept }, State::Running, _) => {
                let export = self
                    .vm
                    .export_layer(kept)
                    .inspect_err(|_| self.vm.resume())?;
                self.state = State::Exporting(Box::new(export), peer);
            }
            (Step::AdoptLayer, State::Exporting(export, _), Some(PageBuffer(file))) => {
                // Part of the guest's memory may be missing then.
                export.put_under_vm(&file).inspect_err(|_| self.vm.stop())?;
            }
            (Step::AddLayer, State::Blank(_, Some(_)), Some(PageBuffer(file))) => {
                self.layers.push(Snapshot::reopen(file)?);
            }
            (Step::Resume, State::Exporting(_, owner), _) if *owner == peer => self.run_on(),
            (Step::Collect, State::Exporting(export, _), Some(buffer)) => {
                let progress = export.next_batch(&mut self.batch)?;
                buffer.put(&self.batch).context("cannot pass a batch on")?;
                return Ok(Answer::Batch {
                    len: self.batch.len(),
                    left: progress.left,
                    is_complete: progress.is_complete,
                });
            }
            (Step::CollectPages, State::Exporting(export, _), Some(buffer)) => {
                let (runs, left) = export.write_pages(&buffer.0)?;
                return Ok(Answer::Pages { runs, left });
            }
            (Step::Rescan { last }, State::Exporting(export, _), _) => {
                let pending = if last {
                    export.finish()
                } else {
                    export.rescan()
                };
                return Ok(Answer::Pending(pending?));
            }
            (Step::Commit, State::Exporting(..), _) => {
                self.vm.let_go_of_locks();
                if let State::Exporting(export, _) =
                    std::mem::replace(&mut self.state, State::Running)
                {
                    self.state = State::Committed(export);
                }
            }
            (Step::Deliver { len }, State::Blank(import, _), Some(buffer)) => {
                buffer
                    .take(len, &mut self.batch)
                    .context("cannot take a batch")?;
                if import.accept(&self.batch)? {
                    self.state = State::Filled;
                    return Ok(Answer::Last);
                }
            }
            (Step::Load, State::Blank(_, Some(_)), _) => self.load()?,
            (Step::TraceReads, State::Filled, _) => self.vm.trace_reads()?,
            (Step::Resume, State::Filled, _) => self.run_guest()?,
            (Step::Resume, State::Committed(_), _) => {
                self.vm.retake_locks()?;
                self.run_on();
            }
            (Step::Resume, State::Running, _) => self.run_on(),
            _ => return Err(Error::Failed("the VM is being saved or moved".into())),
        }
        Ok(Answer::Done)
    }
}
