//! An image is a snapshot whose file was the VM's own memory, so that saving it copies no page.
//!
//! It begins with a snapshot that has no pages. From [`START`] on each page has its own place, and
//! those that the guest never touched are holes. No checksum covers them.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::MapFlags;

use super::Snapshot;
use super::file::Layout;
use super::resident::collapse;
use crate::error::{During, Error};
use crate::memory::{self, HUGE_PAGE, Memory, PAGE, PageSize};
use crate::state::StateError;

/// Room for the state of the most vCPUs.
const START: u64 = HUGE_PAGE;
/// The guest takes its first pages beside those that it booted in. Beyond that many it is no longer
/// small, and gains more from huge pages than it wastes.
const SMALL_GAP: u64 = (32 << 20) / PAGE;

/// Makes an empty file the guest's memory.
pub fn share(memory: &Memory, file: &File) -> io::Result<()> {
    file.set_len(START + memory::size(memory))?;
    let all = 0..memory::pages(memory);
    memory::map_file(memory, all, (file, START), MapFlags::SHARED)
}

impl Snapshot {
    /// Opens what [`Machine::in_image`](crate::Machine::in_image) has made.
    pub fn open_image(file: File) -> Result<Self, Error> {
        let len = file.metadata().during("read the image")?.len();
        let image = Self::read_index(file, Layout::Image)?;
        let needed = image.index.pages.saturating_mul(PAGE).saturating_add(START);
        match len.cmp(&needed) {
            std::cmp::Ordering::Less => Err(StateError::CutShort { len, needed }.into()),
            std::cmp::Ordering::Equal => Ok(image),
            std::cmp::Ordering::Greater => Err(StateError::Corrupt("header").into()),
        }
    }

    /// Moves the parts of an image that are at least half used to huge pages, if its file system
    /// can. What VMs only read, such as the kernel's code, then takes one fault for each.
    pub fn gather_huge_pages(&self) -> Result<(), Error> {
        let extents = self.extents().during("read the image")?;
        let mut used = std::collections::BTreeMap::<u64, u64>::new();
        for page in extents.into_iter().flat_map(|(extent, _)| extent) {
            *used.entry(page * PAGE / HUGE_PAGE).or_default() += PAGE;
        }
        used.retain(|_, bytes| *bytes >= HUGE_PAGE / 2);
        for number in used.into_keys() {
            collapse(&self.file, START + number * HUGE_PAGE);
        }
        Ok(())
    }
}

/// Each run of pages that is no hole, with its offset. A VM that touched a hole would fill it.
pub fn extents(file: &File) -> io::Result<Vec<(Range<u64>, u64)>> {
    let (mut extents, mut end) = (Vec::new(), START);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?.next_multiple_of(PAGE);
        let start = start / PAGE * PAGE;
        extents.push(((start - START) / PAGE..(end - START) / PAGE, start));
    }
}

/// Gives huge pages only to the large gaps between the extents.
pub fn choose_page_sizes(memory: &Memory, extents: &[(Range<u64>, u64)]) {
    let pages = memory::pages(memory);
    memory::choose_page_size(memory, 0..pages, PageSize::Small);
    let ends = extents.iter().map(|(extent, _)| extent.end);
    let starts = extents.iter().map(|(extent, _)| extent.start);
    for (start, end) in [0].into_iter().chain(ends).zip(starts.chain([pages])) {
        if end.saturating_sub(start) > SMALL_GAP {
            memory::choose_page_size(memory, start..end, PageSize::Huge);
        }
    }
}
