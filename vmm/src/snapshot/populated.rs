//! Finds the pages that the guest has touched, without touching the others.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::GuestMemory;

use crate::memory::{Memory, PAGE};
use crate::pages::{self, PageSet};

// Bits of an entry in the page map.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;
const OF_A_FILE: u64 = 1 << 61;
const MAPPED_ONCE: u64 = 1 << 56;
const ENTRIES_PER_READ: u64 = 8192;

#[derive(Clone, Copy)]
pub enum Touch {
    Any,
    /// The VM has its own copy.
    Write,
    /// No file has the page as it is. Unlike `Write`, this misses none that is merged or swapped out.
    Private,
}

impl Touch {
    fn shows_in(self, entry: u64) -> bool {
        match self {
            Self::Any => entry & PRESENT_OR_SWAPPED != 0,
            Self::Write => entry & (OF_A_FILE | MAPPED_ONCE) == MAPPED_ONCE,
            Self::Private => entry & PRESENT_OR_SWAPPED != 0 && entry & OF_A_FILE == 0,
        }
    }
}

/// `page_map` is /proc/self/pagemap. Unlike mincore(2), it knows of pages that are swapped out.
pub fn add_to(
    set: &mut PageSet,
    memory: &Memory,
    page_map: &File,
    (touch, among): (Touch, Range<u64>),
) -> io::Result<()> {
    let mut buffer = vec![[0; 8]; ENTRIES_PER_READ.min(among.end - among.start) as usize];
    for part in pages::within_regions(among) {
        for start in part.clone().step_by(ENTRIES_PER_READ as usize) {
            let on_host = memory.get_host_address(pages::address_of(start));
            let place = on_host.map_err(io::Error::other)? as u64 / PAGE * 8;
            let entries = &mut buffer[..(part.end - start).min(ENTRIES_PER_READ) as usize];
            page_map.read_exact_at(entries.as_flattened_mut(), place)?;
            for (page, entry) in (start..).zip(entries) {
                if touch.shows_in(u64::from_ne_bytes(*entry)) {
                    set.insert(page..page + 1);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn only_touched_pages_are_found() {
    use vm_memory::Bytes;

    let memory = crate::memory::allocate(64 << 20).unwrap();
    crate::memory::advise(&memory, rustix::mm::Advice::LinuxNoHugepage).unwrap();
    memory.write_obj(1u8, pages::address_of(9000)).unwrap();
    memory.read_obj::<u8>(pages::address_of(9500)).unwrap();
    let page_map = File::open("/proc/self/pagemap").unwrap();
    for (touch, second) in [(Touch::Any, Some(9500)), (Touch::Write, None)] {
        let mut set = PageSet::new(16384);
        add_to(&mut set, &memory, &page_map, (touch, 100..16384)).unwrap();
        assert_eq!([(); 3].map(|()| set.pop(0)), [Some(9000), second, None]);
    }
}
