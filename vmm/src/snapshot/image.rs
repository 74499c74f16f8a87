//! An image is a snapshot whose file was the VM's own memory, so that saving it copies no page.
//!
//! It begins with a snapshot that lists its extents, but holds none of their pages. From [`START`]
//! on each page has its own place, and those that the guest never touched are holes. No checksum
//! covers them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::MapFlags;

use super::Snapshot;
use super::file::Layout;
use super::resident::collapse;
use crate::error::{During, Error};
use crate::layout::DEVICE_HOLE;
use crate::memory::{self, HUGE_PAGE, Memory, PAGE, PageSize};
use crate::state::StateError;

/// Room for the state of the most vCPUs.
pub const START: u64 = HUGE_PAGE;
/// The guest takes its first pages beside those that it booted in. Beyond that many it is no longer
/// small, and gains more from huge pages than it wastes.
const SMALL_GAP: u64 = (32 << 20) / PAGE;

/// Makes an empty file the guest's memory. `filled` are the addresses that are about to be written.
/// They get their huge pages now, which costs far less than gathering small ones later.
pub fn share(memory: &Memory, file: &File, filled: &[Range<u64>]) -> io::Result<()> {
    let size = memory::size(memory);
    file.set_len(START + size)?;
    let end = size.min(DEVICE_HOLE);
    let filled = filled.iter().map(|range| range.start..range.end.min(end));
    for start in dense(filled) {
        // Linux collapses no range that is all a hole.
        file.write_all_at(&[0], START + start)?;
        collapse(file, START + start);
    }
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
}

/// The start of each huge page of which these ranges of bytes cover at least half.
pub fn dense(ranges: impl Iterator<Item = Range<u64>>) -> impl Iterator<Item = u64> {
    let mut covered = BTreeMap::<u64, u64>::new();
    for range in ranges.filter(|range| !range.is_empty()) {
        let first = range.start / HUGE_PAGE * HUGE_PAGE;
        for start in (first..range.end).step_by(HUGE_PAGE as usize) {
            *covered.entry(start).or_default() +=
                range.end.min(start + HUGE_PAGE) - range.start.max(start);
        }
    }
    covered.retain(|_, bytes| *bytes >= HUGE_PAGE / 2);
    covered.into_keys()
}

/// Each run of pages that is no hole. A VM that touched a hole would fill it.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut extents, mut end) = (Vec::new(), START);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?.next_multiple_of(PAGE);
        extents.push((start - START) / PAGE..(end - START) / PAGE);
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

#[test]
fn a_huge_page_is_dense_from_half_of_it_on() {
    const MIB: u64 = 1 << 20;
    let (halves, nearly) = (
        [MIB..4 * MIB + MIB / 2, 5 * MIB..5 * MIB + MIB / 2],
        8 * MIB..9 * MIB - 1,
    );
    let found: Vec<_> = dense(halves.into_iter().chain([nearly])).collect();
    assert_eq!(found, [0, 2 * MIB, 4 * MIB]);
}
