//! The handle on a running VM.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crate::bus::Bus;
use crate::config::{NIC_SLOTS, Nic};
use crate::error::Error;
use crate::exit::{Ending, Exit, ExitReason};
use crate::thread::lock;
use crate::virtio::{Net, Vsock};

/// The VM runs until it ends or the process does, whether or not a handle is left.
#[derive(Clone)]
pub struct Vm {
    bus: Arc<Bus>,
    ending: Arc<Ending>,
}

impl Vm {
    pub(crate) fn new(bus: Arc<Bus>, ending: Arc<Ending>) -> Self {
        Self { bus, ending }
    }

    /// Waits for the end. By then every vsock connection is closed.
    pub fn wait(&self) -> Exit {
        Exit {
            reason: self.ending.wait(),
            kernel_log: self.kernel_log(),
        }
    }

    /// Readable from the moment that [`wait`](Self::wait) would return.
    pub fn exit_fd(&self) -> BorrowedFd<'_> {
        self.ending.completed_fd()
    }

    /// Ends the VM, whatever the guest is doing.
    pub fn stop(&self) {
        self.ending.begin(ExitReason::Stopped);
    }

    /// The last 64 KiB of the console. All but printable ASCII, tabs and
    /// newlines is escaped.
    pub fn kernel_log(&self) -> String {
        lock(&self.bus.console).log()
    }

    /// Connects to a vsock port of the guest. If the guest refuses, the stream ends.
    pub fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let transport = &self.bus.virtio[usize::from(NIC_SLOTS)];
        transport.with(|vsock: &mut Vsock| vsock.connect(ours, port))?;
        Ok(theirs)
    }

    /// Fills an empty slot. The guest then binds its virtio-mmio driver to it.
    pub fn attach_nic(&self, slot: u8, nic: Nic) -> Result<(), Error> {
        self.with_slot(slot, |net| net.attach(nic))
    }

    /// Closes the slot's tap. The guest should have unbound its driver.
    pub fn detach_nic(&self, slot: u8) -> Result<(), Error> {
        self.with_slot(slot, Net::detach)
    }

    fn with_slot(
        &self,
        slot: u8,
        change: impl FnOnce(&mut Net) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if slot >= NIC_SLOTS {
            return Err(Error::Config(format!(
                "a VM has at most {NIC_SLOTS} network interfaces"
            )));
        }
        self.bus.virtio[usize::from(slot)].with(change)
    }
}
