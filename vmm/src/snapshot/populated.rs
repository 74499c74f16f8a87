//! Finds the pages that the guest has touched, without touching the others.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use vm_memory::{GuestMemory, GuestMemoryRegion};

use crate::memory::{Memory, PAGE};
use crate::pages::{self, PageSet};

const PRESENT_OR_SWAPPED: u64 = 3 << 62;
const ENTRIES_PER_READ: u64 = 8192;

/// `page_map` is /proc/self/pagemap. Unlike mincore(2), it knows of pages that are swapped out.
pub fn add_to(set: &mut PageSet, memory: &Memory, page_map: &File) -> io::Result<()> {
    let mut buffer = vec![[0; 8]; ENTRIES_PER_READ as usize];
    for region in memory.iter() {
        let (first, count) = (pages::number_of(region.start_addr().0), region.len() / PAGE);
        let on_host = region.as_ptr() as u64 / PAGE;
        for start in (0..count).step_by(ENTRIES_PER_READ as usize) {
            let entries = &mut buffer[..(count - start).min(ENTRIES_PER_READ) as usize];
            page_map.read_exact_at(entries.as_flattened_mut(), (on_host + start) * 8)?;
            for (page, entry) in (first + start..).zip(entries) {
                if u64::from_ne_bytes(*entry) & PRESENT_OR_SWAPPED != 0 {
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
    let mut set = PageSet::new(16384);
    add_to(
        &mut set,
        &memory,
        &File::open("/proc/self/pagemap").unwrap(),
    )
    .unwrap();
    assert_eq!((set.pop(0), set.pop(0)), (Some(9000), None));
}
