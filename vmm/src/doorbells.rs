//! Lets KVM pass a device's kicks on without leaving the kernel.

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};

use crate::error::{During, Error};
use crate::virtio::{QUEUE_NOTIFY, Transport};

/// Repeatable. It waits for a grace period of the host's kernel.
pub fn wire(vm: &VmFd, registers: u64, device: &Transport) -> Result<(), Error> {
    let address = IoEventAddress::Mmio(registers + QUEUE_NOTIFY);
    match vm.register_ioevent(device.kick_event(), &address, NoDatamatch) {
        Err(error) if error.errno() == libc::EEXIST => Ok(()),
        wired => wired.during("wire a device"),
    }
}
