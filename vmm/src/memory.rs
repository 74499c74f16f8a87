//! Guest RAM: private anonymous mappings, filled as they are touched.

use std::io;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryMmap, GuestMemoryRegion, VolatileSlice};

use crate::error::{During, Error};
use crate::layout::{ABOVE_HOLE, DEVICE_HOLE};

pub const PAGE: u64 = 4096;
pub const HUGE_PAGE: u64 = 2 << 20;

/// Booting touches few pages below this.
const SPARSE: u64 = 8 << 20;

pub type Memory = Arc<GuestMemoryMmap>;

pub fn allocate(bytes: u64) -> Result<Memory, Error> {
    let bytes = bytes / PAGE * PAGE;
    let mut ranges = vec![(GuestAddress(0), bytes.min(DEVICE_HOLE) as usize)];
    if bytes > DEVICE_HOLE {
        ranges.push((GuestAddress(ABOVE_HOLE), (bytes - DEVICE_HOLE) as usize));
    }
    let memory = GuestMemoryMmap::from_ranges(&ranges)
        .map_err(io::Error::other)
        .during("map the guest's memory")?;
    let memory = Arc::new(memory);
    // A host without huge pages refuses the advice.
    if let Ok(start) = memory.get_host_address(GuestAddress(0)) {
        // SAFETY: the range is our own mapping, and keeps its contents.
        let _ = unsafe {
            madvise(
                start.cast(),
                bytes.min(SPARSE) as usize,
                Advice::LinuxNoHugepage,
            )
        };
    }
    Ok(memory)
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
            // A host without huge pages refuses the advice.
            let _ = advise(memory, Advice::LinuxNoHugepage);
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
    use super::*;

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
