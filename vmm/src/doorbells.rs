//! Lets KVM pass a device's kicks on without leaving the kernel, and swallow its acknowledgements,
//! which mean nothing on an edge-triggered line.

use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use vmm_sys_util::eventfd::EventFd;

use crate::error::{During, Error};
use crate::layout::virtio_address;
use crate::sync::event;
use crate::virtio::{INTERRUPT_ACK, QUEUE_NOTIFY, Transport};

const WIRING: &str = "wire a device";

pub struct Doorbells {
    vm: Arc<VmFd>,
    unheard: EventFd,
}

impl Doorbells {
    pub fn new(vm: &Arc<VmFd>) -> Result<Self, Error> {
        Ok(Self {
            vm: vm.clone(),
            unheard: event().during(WIRING)?,
        })
    }

    /// Repeatable. It waits for a grace period of the host's kernel.
    pub fn wire(&self, index: usize, device: &Transport) -> Result<(), Error> {
        for (event, register) in [
            (device.kick_event(), QUEUE_NOTIFY),
            (&self.unheard, INTERRUPT_ACK),
        ] {
            let address = IoEventAddress::Mmio(virtio_address(index) + register);
            match self.vm.register_ioevent(event, &address, NoDatamatch) {
                Err(error) if error.errno() == libc::EEXIST => {}
                wired => wired.during(WIRING)?,
            }
        }
        Ok(())
    }
}
