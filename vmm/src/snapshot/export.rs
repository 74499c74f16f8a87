//! Gives a VM out: its memory, in as many passes as the caller likes, and then its state.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use vm_memory::{Bytes, GuestMemory, GuestMemoryRegion, VolatileSlice};

use super::batch::{HEADER_LEN, MAX_BATCH, Piece};
use super::delta::{History, ZEROS};
use super::layer::Layer;
use super::machine;
use super::populated::{self, Touch};
use super::sections::{Format, Sections};
use crate::error::{During, Error, os_result};
use crate::memory::{self, Memory, PAGE};
use crate::pages::{self, PageSet};
use crate::sync::lock;
use crate::vm::Vm;

/// So that a batch returns soon, even among pages of zeros.
const MAX_LOOKED_AT: usize = 8192;

/// A VM has at most one at a time. Dropping it leaves the VM as it is, paused or not.
pub struct Export {
    vm: Vm,
    is_tracking: bool,
    processor: Option<Vec<u8>>,
    pending: PageSet,
    /// No pending page lies below this one.
    cursor: u64,
    /// Those that the reader does not take for zeros.
    given: PageSet,
    layer: Option<Layer>,
    format: Format,
    uses_deltas: bool,
    /// From the second pass on.
    history: Option<History>,
    /// From the start of the last pass, until it is encoded.
    sections: Option<Sections>,
    state: Option<VecDeque<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// The bytes of memory that this pass has yet to look at.
    pub left: u64,
    /// Whether that was the very last batch.
    pub is_complete: bool,
}

impl Vm {
    /// Pauses the VM, and gives it out in one pass. A failure leaves it paused.
    pub fn export(&self) -> Result<Export, Error> {
        self.pause()?;
        let mut export = Export::new(self, false)?;
        export.finish()?;
        Ok(export)
    }

    /// As [`export`](Self::export), but only what a layer above the lowest `kept` of the VM's own
    /// must have. The writer must be [told so](crate::SnapshotWriter::of_layer).
    pub fn export_layer(&self, kept: usize) -> Result<Export, Error> {
        self.pause()?;
        let mut export = Export::empty(self, false)?;
        // First, because a device may write to memory as it is saved.
        export.finish()?;
        let layer = Layer::of(self, kept)?;
        for extent in &layer.extents {
            export.pending.insert(extent.clone());
            export.given.insert(extent.clone());
        }
        export.layer = Some(layer);
        Ok(export)
    }

    /// Gives out the memory of a VM that runs on, and notes what it changes meanwhile.
    pub fn export_live(&self) -> Result<Export, Error> {
        Export::new(self, true)
    }

    fn track_writes(&self, on: bool) -> Result<(), Error> {
        self.0.bus.transports().for_each(|device| device.track(on));
        // SAFETY: each vCPU's thread holds the bus, and that holds the memory.
        unsafe { memory::register(&self.0.bus.memory, &self.0.kvm, on) }
    }
}

impl Export {
    fn empty(vm: &Vm, is_tracking: bool) -> Result<Self, Error> {
        vm.check_disks()?;
        let pages = memory::pages(&vm.0.bus.memory);
        Ok(Self {
            vm: vm.clone(),
            is_tracking,
            processor: Some(machine::describe_processor(vm)?),
            pending: PageSet::new(pages),
            cursor: 0,
            given: PageSet::new(pages),
            format: Format::default(),
            uses_deltas: false,
            history: None,
            sections: None,
            state: None,
            layer: None,
        })
    }

    fn new(vm: &Vm, is_tracking: bool) -> Result<Self, Error> {
        let (mut export, pages) = (
            Self::empty(vm, is_tracking)?,
            memory::pages(&vm.0.bus.memory),
        );
        // First, so that no write falls between the two.
        if is_tracking {
            vm.track_writes(true)?;
        }
        match &vm.0.page_map {
            _ if vm.0.is_in_image => {}
            Some(page_map) => {
                let all = (Touch::Any, 0..pages);
                populated::add_to(&mut export.pending, &vm.0.bus.memory, page_map, all)
                    .during("find the memory that the guest uses")?;
            }
            None => export.pending.insert(0..pages),
        }
        let (mapped, layers) = (lock(&vm.0.mapped), lock(&vm.0.layers));
        for extent in mapped.iter().chain(layers.iter().flatten()) {
            export.pending.insert(extent.clone());
        }
        Ok(export)
    }

    /// For a layer that has been written to `file`, while the VM is still paused. The VM then shares
    /// those pages with each one that loads the layer, and its next layer need not have them.
    pub fn put_under_vm(&self, file: &File) -> Result<(), Error> {
        let layer = self.layer.as_ref();
        let layer = layer.ok_or_else(|| Error::Config("that export is no layer".into()))?;
        layer.put_under(&self.vm, file)
    }

    /// For a reader of the first release. Call it before the first batch.
    pub fn use_format_1(&mut self) {
        self.format = Format::V1;
    }

    /// For a reader that takes the changed parts of a page in place of the whole.
    pub fn use_deltas(&mut self) {
        self.uses_deltas = true;
    }

    /// Begins another pass, over what has changed. Returns its size in bytes.
    pub fn rescan(&mut self) -> Result<u64, Error> {
        if self.is_tracking {
            for (slot, region) in (0..).zip(self.vm.0.bus.memory.iter()) {
                let log = self.vm.0.kvm.get_dirty_log(slot, region.size());
                let first = pages::number_of(region.start_addr().0);
                self.pending
                    .insert_bitmap(first, &log.during("read KVM's log of writes")?);
            }
            for device in self.vm.0.bus.transports() {
                device.collect_writes(&mut self.pending);
            }
        }
        if self.uses_deltas && self.cursor > 0 {
            self.history.get_or_insert_default();
        }
        self.cursor = 0;
        Ok(self.pending.count() * PAGE)
    }

    /// Pauses the VM, and begins the last pass, which ends with the state.
    pub fn finish(&mut self) -> Result<u64, Error> {
        self.vm.pause()?;
        self.sections = Some(machine::save(&self.vm)?);
        let size = self.rescan();
        self.history.iter_mut().for_each(History::close);
        size
    }

    /// Replaces `batch` with the next one, which may be empty.
    pub fn next_batch(&mut self, batch: &mut Vec<u8>) -> Result<Progress, Error> {
        batch.clear();
        if let Some(processor) = self.processor.take() {
            Piece::Processor(&processor).append_to(batch);
        } else {
            self.add_pages(batch)?;
        }
        if let Some(sections) = self.sections.take() {
            self.state = Some(sections.encode(self.format, self.vm.0.vcpus.len())?.into());
        }
        let left = self.pending.count() * PAGE;
        let mut is_complete = false;
        if let Some(state) = self.state.as_mut().filter(|_| left == 0) {
            let room = MAX_BATCH.saturating_sub(batch.len() + 2 * HEADER_LEN);
            let part: Vec<u8> = state.drain(..room.min(state.len())).collect();
            is_complete = room > 0 && state.is_empty();
            if room > 0 {
                Piece::State(self.format, &part).append_to(batch);
            }
            if is_complete {
                Piece::End.append_to(batch);
            }
        }
        Ok(Progress { left, is_complete })
    }

    /// Writes up to [`MAX_BATCH`] bytes of a paused VM's pages to the start of `file`, straight from
    /// the guest's memory. No batch will have them. Returns their runs of page numbers, and the
    /// bytes of memory that are left to look at.
    pub fn write_pages(&mut self, file: &File) -> Result<(Vec<Range<u64>>, u64), Error> {
        let (mut runs, mut room) = (Vec::<Range<u64>>::new(), MAX_BATCH as u64 / PAGE);
        let memory = &self.vm.0.bus.memory;
        for _ in 0..MAX_LOOKED_AT {
            let Some(page) = (room > 0).then(|| self.pending.pop(self.cursor)).flatten() else {
                break;
            };
            self.cursor = page;
            if !self.given.contains(page) && is_zeros(&slice_of(memory, page..page + 1)?) {
                continue;
            }
            room -= 1;
            self.given.insert(page..page + 1);
            match runs.last_mut() {
                Some(run) if run.end == page => run.end += 1,
                _ => runs.push(page..page + 1),
            }
        }
        let mut offset = 0;
        for part in runs.iter().cloned().flat_map(pages::within_regions) {
            let slice = slice_of(memory, part)?;
            write_at(file, &slice, offset).during("write the guest's memory")?;
            offset += slice.len();
        }
        Ok((runs, self.pending.count() * PAGE))
    }

    fn add_pages(&mut self, batch: &mut Vec<u8>) -> Result<(), Error> {
        let (mut content, mut delta) = (ZEROS, Vec::new());
        for _ in 0..MAX_LOOKED_AT {
            if batch.len() + 2 * HEADER_LEN + content.len() > MAX_BATCH {
                break;
            }
            let Some(page) = self.pending.pop(self.cursor) else {
                break;
            };
            self.cursor = page;
            let memory = &self.vm.0.bus.memory;
            memory
                .read_slice(&mut content, pages::address_of(page))
                .map_err(io::Error::other)
                .during("read the guest's memory")?;
            if let Some(history) = &mut self.history {
                let is_known = history.encode(page, &content, &mut delta);
                let was_given = self.given.contains(page);
                self.given.insert(page..page + 1);
                match is_known || !was_given {
                    true => Piece::Changed(page, &delta),
                    false => Piece::Sparse(page, &delta),
                }
                .append_to(batch);
            } else if content != ZEROS {
                self.given.insert(page..page + 1);
                Piece::Page(page, &content).append_to(batch);
            } else if self.given.contains(page) {
                Piece::Zeros(page).append_to(batch);
            }
        }
        Ok(())
    }
}

pub(super) fn slice_of(memory: &Memory, pages: Range<u64>) -> Result<VolatileSlice<'_>, Error> {
    let len = (pages.end - pages.start) * PAGE;
    let slice = memory.get_slice(pages::address_of(pages.start), len as usize);
    slice
        .map_err(io::Error::other)
        .during("read the guest's memory")
}

pub(super) fn is_zeros(page: &VolatileSlice) -> bool {
    let guard = page.ptr_guard();
    let words = guard.as_ptr().cast::<[u64; 8]>();
    // SAFETY: each read is aligned, and within the page.
    (0..page.len() / 64).all(|index| unsafe { words.add(index).read_volatile() } == [0; 8])
}

fn write_at(file: &File, slice: &VolatileSlice, offset: usize) -> io::Result<()> {
    let (guard, fd) = (slice.ptr_guard(), file.as_raw_fd());
    // SAFETY: the kernel reads only the slice.
    let written = unsafe { libc::pwrite(fd, guard.as_ptr().cast(), slice.len(), offset as i64) };
    match os_result(written)? as usize == slice.len() {
        true => Ok(()),
        false => Err(io::ErrorKind::WriteZero.into()),
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.is_tracking {
            // A failure leaves the guest slower, and no worse.
            let _ = self.vm.track_writes(false);
        }
    }
}
