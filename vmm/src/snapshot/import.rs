//! Fills a blank VM, from batches or from a snapshot. The calling thread must not be confined yet.

use rustix::mm::MapFlags;
use vm_memory::{Bytes, GuestMemory};

use super::batch::{self, Piece};
use super::export::slice_of;
use super::file::Layout;
use super::sections::Format;
use super::{Snapshot, delta, image, machine, max_state};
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
        self.load_layers(snapshot, &[])
    }

    /// The same with [layers](Self::export_layer) above the snapshot, from the lowest.
    pub fn load_layers(&self, snapshot: &Snapshot, layers: &[Snapshot]) -> Result<(), Error> {
        let (memory, top) = (&self.0.bus.memory, layers.last().unwrap_or(snapshot));
        let fits = |part: &Snapshot| part.index.pages == memory::pages(memory);
        if !fits(snapshot) || !layers.iter().all(fits) {
            return Err(StateError::Damaged("the memory").into());
        }
        machine::assume_processor(self, &top.index.processor)?;
        if snapshot.layout != Layout::Packed && !self.0.paging.small_pages {
            image::choose_page_sizes(memory, &snapshot.extents());
        }
        let map = |part: &Snapshot| {
            for (extent, offset) in part.extents() {
                memory::map_file(memory, extent, (&part.file, offset), MapFlags::PRIVATE)
                    .during("map the snapshot")?;
            }
            Ok::<_, Error>(part.index.extents.clone())
        };
        *lock(&self.0.mapped) = map(snapshot)?;
        *lock(&self.0.layers) = layers.iter().map(map).collect::<Result<_, _>>()?;
        // A write copies only a small page of a file, so its huge pages cost nothing.
        let paging = Paging {
            small_pages: false,
            ..self.0.paging
        };
        paging.apply(memory)?;
        machine::restore(self, &top.index.state, top.format)?;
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
                (Piece::Changed(page, lines), true) => {
                    let page = slice_of(memory, page..page + 1)?;
                    for (offset, line) in delta::lines(lines) {
                        page.write_slice(line, offset)
                            .map_err(|_| batch::damaged())?;
                    }
                }
                (Piece::Sparse(page, lines), true) => {
                    let mut content = delta::ZEROS;
                    delta::apply(lines, &mut content);
                    slice_of(memory, page..page + 1)?.copy_from(&content);
                }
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
