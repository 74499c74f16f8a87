//! Guest RAM: private anonymous mappings, filled as they are touched.

use std::io;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryMmap, GuestMemoryRegion};

use crate::error::{During, Error, os_result};
use crate::layout::{ABOVE_HOLE, DEVICE_HOLE};

pub const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;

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
    for region in memory.iter() {
        // SAFETY: the range is our own mapping, and this advice keeps its contents.
        os_result(unsafe {
            libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_DONTDUMP)
        })
        .during("keep the guest's memory out of core dumps")?;
    }
    // Booting touches only a few pages down there. A host without huge pages refuses the advice.
    if let Ok(start) = memory.get_host_address(GuestAddress(0)) {
        // SAFETY: as above.
        unsafe {
            libc::madvise(
                start.cast(),
                bytes.min(HUGE_PAGE) as usize,
                libc::MADV_NOHUGEPAGE,
            )
        };
    }
    Ok(Arc::new(memory))
}

/// Gives the memory to a VM.
///
/// # Safety
///
/// No vCPU of the VM may run once the memory has been dropped.
pub unsafe fn register(memory: &Memory, vm: &VmFd) -> Result<(), Error> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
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
