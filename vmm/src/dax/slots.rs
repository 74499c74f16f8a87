//! The window's memory slots. KVM keeps data for each page of one, so the high part gets its slots
//! only as files need them. None is removed, since KVM would drop all its page tables for that.

use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;

use crate::layout::{DAX_WINDOW, DAX_WINDOW_SIZE};

/// RAM has those before it.
const FIRST_SLOT: u32 = 2;

pub struct Slots {
    vm: Arc<VmFd>,
    /// Of the window, in the monitor.
    address: u64,
    next: u32,
    high: Range<u64>,
    covered_to: u64,
}

impl Slots {
    /// # Safety
    ///
    /// The window must stay at `address` for as long as a vCPU runs.
    pub unsafe fn new(
        vm: Arc<VmFd>,
        address: u64,
        high: Range<u64>,
    ) -> Result<Self, kvm_ioctls::Error> {
        let mut slots = Self {
            vm,
            address,
            next: FIRST_SLOT,
            covered_to: high.start,
            high,
        };
        slots.add(0..DAX_WINDOW_SIZE).map(|()| slots)
    }

    /// Each slot at least doubles the high part, so a guest cannot make many.
    pub fn cover(&mut self, end: u64) -> Result<(), kvm_ioctls::Error> {
        if end > self.covered_to {
            let doubled = 2 * self.covered_to - self.high.start;
            let end = end.max(doubled).min(self.high.end);
            self.add(self.covered_to..end)?;
            self.covered_to = end;
        }
        Ok(())
    }

    fn add(&mut self, offsets: Range<u64>) -> Result<(), kvm_ioctls::Error> {
        let region = kvm_userspace_memory_region {
            slot: self.next,
            // Each file's own mapping says whether it can be written to.
            flags: 0,
            guest_phys_addr: DAX_WINDOW + offsets.start,
            memory_size: offsets.end - offsets.start,
            userspace_addr: self.address + offsets.start,
        };
        // SAFETY: it lies in the window, and beside the regions of RAM.
        unsafe { self.vm.set_user_memory_region(region) }?;
        self.next += 1;
        Ok(())
    }
}
