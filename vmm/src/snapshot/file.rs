//! The snapshot file: a header, the memory in use, and an index. docs/snapshots.md has the layout.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use super::batch::{self, MAX_BATCH, Piece};
use super::sections::Format;
use super::{image, layer, max_state};
use crate::error::{During, Error};
use crate::memory::PAGE;
use crate::state::StateError;

const MAGIC: [u8; 8] = *b"RUNXCSNP";
const VERSION: u32 = Format::V2 as u32;
const MAX_INDEX: u64 = 1 << 30;
/// Each extent is a mapping of its own, so one spans shorter gaps than these, as holes.
const MIN_GAP: u64 = 64;
const MAX_EXTENTS: u64 = 4096;
const WRITING: &str = "write the snapshot";
const READING: &str = "read the snapshot";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    #[serde(with = "serde_bytes")]
    label: Vec<u8>,
    pub pages: u64,
    /// In ascending order.
    pub extents: Vec<Range<u64>>,
    memory_checksum: u32,
    #[serde(with = "serde_bytes")]
    pub processor: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
}

/// Turns the batches of [`Vm::export`](crate::Vm::export) into a snapshot.
pub struct SnapshotWriter<'a> {
    file: &'a File,
    /// Where the next page goes.
    offset: u64,
    /// That of the batches' state.
    format: Format,
    index: Index,
    checksum: Hasher,
    is_image: bool,
    is_layer: bool,
}

impl<'a> SnapshotWriter<'a> {
    /// The file must be empty, or the memory of a VM that [boots in it](crate::Machine::in_image).
    /// Until the last batch it has no header, and so is no snapshot.
    /// `memory` is the VM's, in bytes, and `label` is the caller's to fill.
    pub fn new(file: &'a File, memory: u64, label: Vec<u8>) -> Result<Self, Error> {
        Ok(Self {
            file,
            offset: PAGE,
            format: Format::default(),
            index: Index {
                label,
                pages: memory / PAGE,
                ..Index::default()
            },
            checksum: Hasher::new(),
            is_image: file.metadata().during(WRITING)?.len() > 0,
            is_layer: false,
        })
    }

    /// For the batches of [`Vm::export_layer`](crate::Vm::export_layer).
    pub fn of_layer(file: &'a File, memory: u64, label: Vec<u8>) -> Result<Self, Error> {
        Ok(Self {
            is_layer: true,
            ..Self::new(file, memory, label)?
        })
    }

    /// Returns whether that batch was the last.
    pub fn accept(&mut self, batch: &[u8]) -> Result<bool, Error> {
        let limit = max_state(self.index.pages);
        for piece in batch::parse(batch, self.index.pages)? {
            match piece {
                Piece::Processor(bytes) => self.index.processor = bytes.into(),
                Piece::Page(page, bytes) => self.add_run(page..page + 1, bytes).map(drop)?,
                Piece::State(format, part) if self.index.state.len() <= limit => {
                    self.index.state.extend_from_slice(part);
                    self.format = format;
                }
                Piece::End => return self.finish().during(WRITING).map(|()| true),
                _ => return Err(batch::damaged().into()),
            }
        }
        Ok(false)
    }

    /// Takes what [`Export::write_pages`](crate::Export::write_pages) has returned and written.
    pub fn accept_pages(&mut self, runs: &[Range<u64>], mut bytes: &[u8]) -> Result<(), Error> {
        for run in runs {
            bytes = self.add_run(run.clone(), bytes)?;
        }
        Ok(())
    }

    /// Returns the bytes that follow the run's.
    fn add_run<'b>(&mut self, run: Range<u64>, bytes: &'b [u8]) -> Result<&'b [u8], Error> {
        let next = self.index.extents.last().map_or(0, |extent| extent.end);
        let is_sound = next <= run.start && !run.is_empty() && run.end <= self.index.pages;
        let len = is_sound.then(|| ((run.end - run.start) * PAGE) as usize);
        let (bytes, rest) = len
            .and_then(|len| bytes.split_at_checked(len))
            .ok_or_else(batch::damaged)?;
        let (gap, count) = (run.start - next, self.index.extents.len());
        let spanned = match self.is_layer {
            // A hole would hide the page beneath it.
            true => 1,
            false => MIN_GAP.max(self.index.pages / MAX_EXTENTS),
        };
        match self.index.extents.last_mut() {
            Some(extent) if gap < spanned => {
                (0..gap).for_each(|_| self.checksum.update(&[0; PAGE as usize]));
                self.offset += gap * PAGE;
                extent.end = run.end;
            }
            _ if self.is_layer && count == layer::MAX_EXTENTS => {
                return Err(batch::damaged().into());
            }
            _ => self.index.extents.push(run),
        }
        self.checksum.update(bytes);
        self.file.write_all_at(bytes, self.offset).during(WRITING)?;
        self.offset += bytes.len() as u64;
        Ok(rest)
    }

    fn finish(&mut self) -> io::Result<()> {
        if self.is_image {
            self.index.extents = image::extents(self.file)?;
        }
        self.index.memory_checksum = self.checksum.clone().finalize();
        let index = postcard::to_stdvec(&self.index).map_err(io::Error::other)?;
        let place = [self.offset, index.len() as u64].map(u64::to_le_bytes);
        self.file.write_all_at(&index, self.offset)?;
        let header = [
            &MAGIC[..],
            &(self.format as u32).to_le_bytes(),
            &index_checksum(self.format as u32, place.as_flattened(), &index).to_le_bytes(),
            place.as_flattened(),
        ];
        self.file.write_all_at(&header.concat(), 0)
    }
}

/// It starts from a value of each version's own, so that a damaged version shows too.
fn index_checksum(version: u32, place: &[u8], index: &[u8]) -> u32 {
    let mut checksum = Hasher::new_with_initial(version - 1);
    checksum.update(place);
    checksum.update(index);
    checksum.finalize()
}

/// A snapshot whose checksums hold. The file must not change while a VM has it loaded.
pub struct Snapshot {
    pub(super) file: File,
    pub(super) index: Index,
    pub(super) format: Format,
    pub(super) layout: Layout,
}

/// Where the file has the guest's pages.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// One extent after another.
    Packed,
    /// The file is the guest's memory, page for page.
    Resident,
    /// As [`image`] describes.
    Image,
}

impl Snapshot {
    /// Reads all of the file, to check it.
    pub fn open(file: File) -> Result<Self, Error> {
        let snapshot = Self::reopen(file)?;
        let end = snapshot.index.end_of_memory().unwrap_or_default();
        if memory_checksum(&snapshot.file, end).during(READING)? != snapshot.index.memory_checksum {
            return Err(StateError::Corrupt("memory").into());
        }
        Ok(snapshot)
    }

    /// For a file that another process has [opened](Self::open). The memory is not checked again.
    pub fn reopen(file: File) -> Result<Self, Error> {
        Self::read_index(file, Layout::Packed)
    }

    pub(super) fn read_index(file: File, layout: Layout) -> Result<Self, Error> {
        let len = file.metadata().during(READING)?.len();
        let mut header = [0; 32];
        let start = &mut header[..len.min(32) as usize];
        file.read_exact_at(start, 0).during(READING)?;
        if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) {
            return Err(StateError::Foreign.into());
        }
        let field = |at: usize, len: usize| {
            let bytes = header[at..at + len].iter().rev();
            bytes.fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let (version, checksum) = (field(8, 4) as u32, field(12, 4) as u32);
        let (offset, size) = (field(16, 8), field(24, 8));
        if version > VERSION {
            let (found, known) = (version, VERSION);
            return Err(StateError::Newer { found, known }.into());
        }
        let needed = offset.saturating_add(size).max(PAGE);
        if len < needed {
            return Err(StateError::CutShort { len, needed }.into());
        }
        let corrupt = |part| Error::from(StateError::Corrupt(part));
        if version == 0 || (len > needed && layout == Layout::Packed) || size > MAX_INDEX {
            return Err(corrupt("header"));
        }
        let mut index = vec![0; size as usize];
        file.read_exact_at(&mut index, offset).during(READING)?;
        let index = (index_checksum(version, &header[16..], &index) == checksum)
            .then(|| postcard::from_bytes::<Index>(&index).ok())
            .flatten()
            .filter(|index| match (index.end_of_memory(), layout) {
                (Some(_), Layout::Image) => offset == PAGE,
                (end, _) => end == Some(offset),
            })
            .ok_or_else(|| corrupt("index"))?;
        Ok(Self {
            file,
            index,
            format: if version == VERSION {
                Format::V2
            } else {
                Format::V1
            },
            layout,
        })
    }

    pub fn label(&self) -> &[u8] {
        &self.index.label
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Each run of pages, with its offset in the file.
    pub(super) fn extents(&self) -> Vec<(Range<u64>, u64)> {
        let listed = self.index.extents.iter().cloned();
        let packed = |next: &mut u64, extent: Range<u64>| {
            let offset = *next;
            *next += (extent.end - extent.start) * PAGE;
            Some((extent, offset))
        };
        let start = match self.layout {
            Layout::Packed => return listed.scan(PAGE, packed).collect(),
            Layout::Resident => 0,
            Layout::Image => image::START,
        };
        listed
            .map(|run| (run.clone(), start + run.start * PAGE))
            .collect()
    }
}

impl Index {
    /// None if the extents are out of order, or out of the memory.
    fn end_of_memory(&self) -> Option<u64> {
        let (mut next, mut stored) = (0, 1u64);
        for extent in &self.extents {
            (next <= extent.start && !extent.is_empty() && extent.end <= self.pages)
                .then_some(())?;
            next = extent.end;
            stored = stored.checked_add(extent.end - extent.start)?;
        }
        stored.checked_mul(PAGE)
    }
}

fn memory_checksum(file: &File, end: u64) -> io::Result<u32> {
    let (mut checksum, mut buffer) = (Hasher::new(), vec![0; MAX_BATCH]);
    for offset in (PAGE..end).step_by(MAX_BATCH) {
        let part = &mut buffer[..(end - offset).min(MAX_BATCH as u64) as usize];
        file.read_exact_at(part, offset)?;
        checksum.update(part);
    }
    Ok(checksum.finalize())
}
