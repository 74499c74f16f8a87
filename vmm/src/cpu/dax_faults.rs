//! Tells the guest that a page of its DAX window has gone.
//!
//! KVM reports that as EFAULT, without an address, and so just like a page of RAM that the host
//! cannot supply. The guest gives up the whole window, and a fault that comes again is RAM's.

use kvm_ioctls::VcpuFd;

use crate::dax::DaxWindow;

const PAGE_FAULT: u8 = 14;
/// A bit of the error code that no processor sets.
const DAX_ERROR_CODE: u32 = 1 << 14;

#[derive(Default)]
pub struct DaxFaults {
    idle_since: Option<u64>,
}

impl DaxFaults {
    /// False if the window is not to blame.
    pub fn pass_on(&mut self, vcpu: &VcpuFd, window: &DaxWindow) -> bool {
        match window.idle_since() {
            // Another vCPU may have just had the window emptied.
            Some(now) => self.idle_since.replace(now) != Some(now),
            None => raise(vcpu).is_some(),
        }
    }
}

fn raise(vcpu: &VcpuFd) -> Option<()> {
    let mut events = vcpu.get_vcpu_events().ok()?;
    let exception = &mut events.exception;
    // Delivering an event touches only RAM.
    if exception.injected | exception.pending | events.interrupt.injected | events.nmi.injected != 0
    {
        return None;
    }
    (exception.injected, exception.nr) = (1, PAGE_FAULT);
    (exception.has_error_code, exception.error_code) = (1, DAX_ERROR_CODE);
    // Other threads may have changed the parts that these flags stand for.
    events.flags = 0;
    vcpu.set_vcpu_events(&events).ok()
}
