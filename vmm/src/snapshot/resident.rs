//! A snapshot that is kept in memory for many VMs. What they only read, such as the kernel's code,
//! then takes one fault for each huge page.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::{io, ptr};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::file::Layout;
use super::{Snapshot, image};
use crate::error::{During, Error};
use crate::memory::{HUGE_PAGE, PAGE};

impl Snapshot {
    /// Copies the memory to a sealed file in which each page has its own place.
    pub fn into_resident(mut self) -> Result<Self, Error> {
        let (file, dense) = self.spread_out().during("copy a snapshot to memory")?;
        let huge = (dense.iter()).map(|start| start / PAGE..(start + HUGE_PAGE) / PAGE);
        self.index.extents = union(self.index.extents.iter().cloned().chain(huge).collect());
        (self.file, self.layout) = (file, Layout::Resident);
        Ok(self)
    }

    /// Also returns the start of each huge page that is at least half used.
    fn spread_out(&self) -> io::Result<(File, Vec<u64>)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("template", flags)?);
        file.set_len(self.index.pages * PAGE)?;
        let mut used = Vec::new();
        let mut bytes = [0; PAGE as usize];
        for (extent, offset) in self.extents() {
            for (page, offset) in extent.zip((offset..).step_by(PAGE as usize)) {
                self.file.read_exact_at(&mut bytes, offset)?;
                if bytes != [0; PAGE as usize] {
                    file.write_all_at(&bytes, page * PAGE)?;
                    used.push(page * PAGE..(page + 1) * PAGE);
                }
            }
        }
        let is_whole = |start: &u64| start + HUGE_PAGE <= self.index.pages * PAGE;
        let dense: Vec<_> = image::dense(used.into_iter()).filter(is_whole).collect();
        dense.iter().for_each(|&start| collapse(&file, start));
        fcntl_add_seals(
            &file,
            SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
        )?;
        Ok((file, dense))
    }
}

/// A host before Linux 6.1, or one that is short of huge pages, keeps the small ones.
pub fn collapse(file: &File, offset: u64) {
    const SIZE: usize = HUGE_PAGE as usize;
    let fixed = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: maps over an aligned part of a new reservation, and removes both.
    unsafe {
        let room = mmap_anonymous(
            ptr::null_mut(),
            2 * SIZE,
            ProtFlags::empty(),
            MapFlags::PRIVATE,
        );
        let Ok(room) = room else { return };
        let start = room.map_addr(|address| address.next_multiple_of(SIZE));
        if mmap(start, SIZE, ProtFlags::READ, fixed, file, offset).is_ok() {
            libc::madvise(start, SIZE, libc::MADV_COLLAPSE);
        }
        // It fails only for a range that is not aligned.
        let _ = munmap(room, 2 * SIZE);
    }
}

pub fn union(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

#[test]
fn ranges_that_touch_are_joined() {
    assert_eq!(union(vec![9..12, 0..8, 2..4, 12..13]), [0..8, 9..13]);
}
