//! Fills a blank VM, from batches or from a snapshot. The calling thread must not be confined yet.

use rustix::mm::MapFlags;
use vm_memory::{Bytes, GuestMemory};

use super::batch::{self, Piece};
use super::file::Layout;
use super::sections::Format;
use super::{Snapshot, image, machine, max_state};
use crate::error::{During, Error};
use crate::memory::{self, PAGE, Paging};
use crate::pages;
use crate::state::StateError;
use crate::sync::lock;
use crate::vm::Vm;

pub struct Import {
    vm: Vm,
    has_processor: bool,
    state: Vec<u8>,
    format: Format,
}

impl Vm {
    /// The share must hold the guest's files by the last batch. Their locks wait for
    /// [`take_locks`](Self::take_locks), as the source may still have them.
    pub fn import(&self) -> Import {
        Import {
            vm: self.clone(),
            has_processor: false,
            state: Vec::new(),
            format: Format::default(),
        }
    }

    /// Maps the snapshot's memory, to be read when it is touched and copied when it is written.
    /// The share must hold the guest's files.
    pub fn load(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let memory = &self.0.bus.memory;
        if snapshot.index.pages != memory::pages(memory) {
            return Err(StateError::Damaged("the memory").into());
        }
        machine::assume_processor(self, &snapshot.index.processor)?;
        let extents = snapshot.extents();
        if snapshot.layout == Layout::Image {
            image::choose_page_sizes(memory, &extents);
        }
        for (extent, offset) in extents {
            let place = (&snapshot.file, offset);
            memory::map_file(memory, extent.clone(), place, MapFlags::PRIVATE)
                .during("map the snapshot")?;
            lock(&self.0.mapped).push(extent);
        }
        // A write copies only a small page of a file, so its huge pages cost nothing.
        let paging = Paging {
            small_pages: false,
            ..self.0.paging
        };
        paging.apply(memory)?;
        machine::restore(self, &snapshot.index.state, snapshot.format)?;
        self.take_locks()
    }
}

impl Import {
    /// Returns whether that batch was the last.
    pub fn accept(&mut self, batch: &[u8]) -> Result<bool, Error> {
        let memory = &self.vm.0.bus.memory;
        let pages = memory::pages(memory);
        for piece in batch::parse(batch, pages)? {
            match (piece, self.has_processor) {
                (Piece::Processor(bytes), false) => {
                    machine::assume_processor(&self.vm, bytes)?;
                    self.has_processor = true;
                }
                (Piece::Page(page, bytes), true) => memory
                    .write_slice(bytes, pages::address_of(page))
                    .map_err(|_| batch::damaged())?,
                (Piece::Zeros(page), true) => {
                    let slice = memory.get_slice(pages::address_of(page), PAGE as usize);
                    memory::discard(&slice.map_err(|_| batch::damaged())?);
                }
                (Piece::State(format, part), true) if self.state.len() <= max_state(pages) => {
                    self.state.extend_from_slice(part);
                    self.format = format;
                }
                (Piece::End, true) => {
                    return machine::restore(&self.vm, &self.state, self.format).map(|()| true);
                }
                _ => return Err(batch::damaged().into()),
            }
        }
        Ok(false)
    }
}
