//! Guest RAM: private anonymous mappings, filled as they are touched.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use vm_memory::{
    AtomicInteger, GuestMemory, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MmapRegion,
    VolatileMemory, VolatileSlice,
};

use crate::error::{During, Error};
pub use crate::layout::PAGE;
use crate::pages;

pub const HUGE_PAGE: u64 = 2 << 20;

/// Booting touches few pages below this.
const SPARSE: u64 = 8 << 20;

pub type Memory = Arc<GuestMemoryMmap>;

pub fn allocate(bytes: u64) -> Result<Memory, Error> {
    let bytes = bytes / PAGE * PAGE;
    let regions = pages::within_regions(0..bytes / PAGE).map(|part| {
        let mapping = aligned_mapping(((part.end - part.start) * PAGE) as usize)?;
        GuestRegionMmap::new(mapping, pages::address_of(part.start))
            .ok_or_else(|| io::Error::other("it is too large"))
    });
    let memory = regions
        .collect::<io::Result<_>>()
        .and_then(|regions| GuestMemoryMmap::from_regions(regions).map_err(io::Error::other));
    let memory = Arc::new(memory.during("map the guest's memory")?);
    let sparse = bytes.min(SPARSE) / PAGE;
    choose_page_size(&memory, 0..sparse, PageSize::Small);
    choose_page_size(&memory, sparse..bytes / PAGE, PageSize::Huge);
    Ok(memory)
}

/// KVM maps a huge page only at a host address that is aligned like the guest's. vm-memory takes
/// no address, so this leaves Linux an aligned gap of just that length to choose.
fn aligned_mapping(len: usize) -> io::Result<MmapRegion> {
    const SLACK: usize = 2 * HUGE_PAGE as usize;
    let (nothing, private) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: makes a new reservation, and removes each part of it once.
    unsafe {
        let room = mmap_anonymous(ptr::null_mut(), len + SLACK, nothing, private)?;
        let before = (room.addr() + 1).next_multiple_of(HUGE_PAGE as usize) - room.addr();
        munmap(room.byte_add(before), len)?;
        let mapping = MmapRegion::new(len).map_err(io::Error::other);
        munmap(room, before)?;
        munmap(room.byte_add(before + len), SLACK - before)?;
        mapping
    }
}

#[derive(Clone, Copy)]
pub enum PageSize {
    Small,
    Huge,
}

/// A host whose policy is `madvise` gives huge pages only where it is asked to.
pub fn choose_page_size(memory: &Memory, range: Range<u64>, size: PageSize) {
    let advice = match size {
        PageSize::Small => Advice::LinuxNoHugepage,
        PageSize::Huge => Advice::LinuxHugepage,
    };
    for part in slices_of(memory, range).flatten() {
        // A host without huge pages refuses the advice.
        // SAFETY: the range is our own mapping, and keeps its contents.
        let _ = unsafe { madvise(part.ptr_guard_mut().as_ptr().cast(), part.len(), advice) };
    }
}

/// Gives the VM its own copy of these pages, as a write would. It needs Linux 5.14.
pub fn populate(memory: &Memory, range: Range<u64>) -> io::Result<()> {
    for part in slices_of(memory, range).flatten() {
        let start = part.ptr_guard_mut().as_ptr().cast();
        // SAFETY: the range is our own mapping, and keeps its contents.
        unsafe { madvise(start, part.len(), Advice::LinuxPopulateWrite) }?;
    }
    Ok(())
}

/// Gives each of these pages a mapping of its own, as far as Linux allows.
pub fn separate(memory: &Memory, range: Range<u64>) {
    let every_other = range.step_by(2).map(|page| page..page + 1);
    for page in every_other.flat_map(|page| slices_of(memory, page).flatten()) {
        let start = page.ptr_guard_mut().as_ptr().cast();
        // SAFETY: the page is our own mapping, and keeps its contents.
        let _ = unsafe { madvise(start, page.len(), Advice::Random) };
    }
}

/// Puts a part of a file in the place of these pages. `sharing` is `SHARED` or `PRIVATE`.
pub fn map_file(
    memory: &Memory,
    range: Range<u64>,
    (file, mut offset): (&File, u64),
    sharing: MapFlags,
) -> io::Result<()> {
    for part in slices_of(memory, range) {
        let part = part.ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: replaces a part of the guest's memory, to which no reference exists.
        unsafe {
            mmap(
                part.ptr_guard_mut().as_ptr().cast(),
                part.len(),
                ProtFlags::READ | ProtFlags::WRITE,
                sharing | MapFlags::FIXED | MapFlags::NORESERVE,
                file,
                offset,
            )
        }?;
        offset += part.len() as u64;
    }
    Ok(())
}

fn slices_of(
    memory: &Memory,
    range: Range<u64>,
) -> impl Iterator<Item = Option<VolatileSlice<'_>>> {
    pages::within_regions(range).map(|part| {
        let len = (part.end - part.start) * PAGE;
        slice(memory, pages::address_of(part.start).0, len as usize)
    })
}

/// How the host backs the guest's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging {
    /// No huge pages, for a VM that touches a little here and there, as a clone does.
    pub small_pages: bool,
    /// Lets the host's KSM merge its pages with those of any process that allows the same.
    pub mergeable: bool,
}

impl Paging {
    pub(crate) fn apply(self, memory: &Memory) -> Result<(), Error> {
        advise(memory, Advice::LinuxDontDump)
            .during("keep the guest's memory out of core dumps")?;
        if self.small_pages {
            choose_page_size(memory, 0..pages(memory), PageSize::Small);
        }
        if self.mergeable {
            advise(memory, Advice::LinuxMergeable).during("offer the guest's memory to KSM")?;
        }
        Ok(())
    }
}

/// For advice that keeps the contents.
pub fn advise(memory: &Memory, advice: Advice) -> io::Result<()> {
    memory.iter().try_for_each(|region| {
        // SAFETY: the range is our own mapping, to which no reference exists.
        Ok(unsafe { madvise(region.as_ptr().cast(), region.size(), advice) }?)
    })
}

/// As `get_slice`, whose search and errors cost more than a small packet's copy.
#[inline]
pub fn slice(memory: &Memory, address: u64, len: usize) -> Option<VolatileSlice<'_>> {
    let mut regions = memory.iter();
    let (region, offset) = regions.find_map(|region| {
        let offset = address.wrapping_sub(region.start_addr().0);
        (offset < region.len()).then_some((region, offset as usize))
    })?;
    // SAFETY: the range lies in the mapping, which only volatile accesses touch.
    let whole = || unsafe { VolatileSlice::new(region.as_ptr().add(offset), len) };
    (len <= region.size() - offset).then(whole)
}

/// None unless the word is in the memory, and aligned.
pub fn with_atomic<A: AtomicInteger, T>(
    memory: &Memory,
    address: u64,
    action: impl FnOnce(&A) -> T,
) -> Option<T> {
    let slice = slice(memory, address, size_of::<A>())?;
    slice.get_atomic_ref(0).ok().map(action)
}

/// Frees the whole pages within a range. They then read as zeros, or as the snapshot has them.
pub fn discard(range: &VolatileSlice) {
    const PAGE_SIZE: usize = PAGE as usize;
    let start = range.ptr_guard_mut().as_ptr();
    let skipped = start.align_offset(PAGE_SIZE);
    let length = range.len().saturating_sub(skipped) / PAGE_SIZE * PAGE_SIZE;
    // Pages that the host cannot free are still good memory.
    // SAFETY: the pages lie in guest memory, to which no reference exists.
    let _ = unsafe {
        madvise(
            start.wrapping_add(skipped).cast(),
            length,
            Advice::LinuxDontNeed,
        )
    };
}

/// Takes whole pages out of the image that a VM boots in. For any other VM it does nothing.
pub fn punch_hole(pages: &VolatileSlice) {
    let start = pages.ptr_guard_mut().as_ptr().cast();
    // Linux refuses this for a private mapping.
    // SAFETY: the pages lie in guest memory, to which no reference exists.
    let _ = unsafe { madvise(start, pages.len(), Advice::LinuxRemove) };
}

/// Gives the memory to a VM, or changes whether KVM logs the writes to it.
///
/// # Safety
///
/// No vCPU of the VM may run once the memory has been dropped.
pub unsafe fn register(memory: &Memory, vm: &VmFd, logged: bool) -> Result<(), Error> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: if logged { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and the caller keeps them mapped.
        unsafe { vm.set_user_memory_region(region) }.during("give the VM its memory")?;
    }
    Ok(())
}

pub fn size(memory: &Memory) -> u64 {
    memory.iter().map(|region| region.len()).sum()
}

pub fn pages(memory: &Memory) -> u64 {
    size(memory) / PAGE
}

#[cfg(test)]
mod tests {
    use vm_memory::GuestAddress;

    use super::*;
    use crate::layout::{ABOVE_HOLE, DEVICE_HOLE};

    /// Linux 6.7 and later align by themselves, but not these lengths.
    #[test]
    fn memory_is_aligned_for_huge_pages() {
        let all: Vec<_> = (1..=8)
            .map(|odd| allocate((1 << 30) + odd * PAGE))
            .collect();
        for memory in all {
            let start = memory.unwrap().get_host_address(GuestAddress(0)).unwrap();
            assert_eq!(start as u64 % HUGE_PAGE, 0);
        }
    }

    #[test]
    fn a_slice_is_what_vm_memory_would_give() {
        let memory = allocate(DEVICE_HOLE + PAGE).unwrap();
        let place = |slice: VolatileSlice| (slice.ptr_guard().as_ptr(), slice.len());
        for edge in [0, DEVICE_HOLE, ABOVE_HOLE, ABOVE_HOLE + PAGE] {
            for address in (-2..=2).map(|step| edge.wrapping_add_signed(step)) {
                for len in [0, 1, 2, 3, PAGE as usize, 1 << 32, usize::MAX] {
                    let expected = memory.get_slice(GuestAddress(address), len).ok();
                    let found = slice(&memory, address, len);
                    assert_eq!(found.map(place), expected.map(place), "{address:#x}+{len}");
                }
            }
        }
    }
}
