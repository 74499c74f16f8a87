//! The handle on a running VM.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_bindings::kvm_cpuid_entry2;
use kvm_ioctls::VmFd;

use crate::bus::Bus;
use crate::config::{Disk, NIC_SLOTS};
use crate::cpu::Vcpu;
use crate::doorbells;
use crate::error::Error;
use crate::exit::{Ending, Exit, ExitReason};
use crate::layout::{VIRTIO_DEVICES, virtio_address};
use crate::memory::Paging;
use crate::pause_gate::DRAIN_LIMIT;
use crate::state::{Saved, StateError};
use crate::sync::lock;
use crate::virtio::{Block, Fs, Transport, Vsock};

/// The VM runs until it ends or the process does, whether or not a handle is left.
#[derive(Clone)]
pub struct Vm(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub bus: Bus,
    pub ending: Arc<Ending>,
    pub kvm: Arc<VmFd>,
    /// Each is locked by its thread, unless the VM is paused.
    pub vcpus: Vec<Mutex<Vcpu>>,
    /// What each vCPU has told the guest of itself.
    pub identities: Mutex<Vec<Saved>>,
    /// What this host could tell it.
    pub supported: Vec<kvm_cpuid_entry2>,
    pub paging: Paging,
    pub page_map: Option<File>,
    /// Its memory is a file's, so an export leaves that out.
    pub is_in_image: bool,
    /// The pages that a snapshot backs.
    pub mapped: Mutex<Vec<Range<u64>>>,
    /// The same for each layer above that, from the lowest.
    pub layers: Mutex<Vec<Vec<Range<u64>>>>,
    pub clock_lag_us: Mutex<i64>,
}

impl Vm {
    pub(crate) fn new(parts: Parts) -> Self {
        Self(Arc::new(parts))
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = (&'static str, &Arc<Transport>)> {
        VIRTIO_DEVICES.into_iter().zip(&self.0.bus.virtio)
    }

    /// Returns once neither a vCPU nor a device touches the guest's memory. Its clock runs on.
    pub fn pause(&self) -> Result<(), Error> {
        if !self.0.ending.pause_gate.close(DRAIN_LIMIT) {
            let cause = "a vCPU waits for a file system that does not answer";
            return Err(StateError::Unavailable(cause.into()).into());
        }
        let mut devices = self.0.bus.transports();
        Ok(devices.try_for_each(|device| device.pause())?)
    }

    /// If a lock that was let go of cannot be taken again, the VM ends.
    pub fn resume(&self) {
        self.0.bus.transports().for_each(|device| device.resume());
        self.0.ending.pause_gate.open();
    }

    /// Keeps the vCPUs out of the guest for this long from now, and returns at once.
    pub fn stall(&self, time: Duration) {
        self.0.ending.pause_gate.stall(time);
    }

    /// For a VM that was loaded from an image: the host's time between the saving and the loading,
    /// which the guest's clocks have missed. It errs on the long side. For any other VM it is 0.
    pub fn clock_lag_us(&self) -> i64 {
        *lock(&self.0.clock_lag_us)
    }

    /// Gives up a paused guest's file locks on the host, for its successor to take.
    pub fn let_go_of_locks(&self) {
        self.0.bus.virtio.iter().for_each(|device| device.let_go());
    }

    /// Takes the locks of an imported guest. The calling thread must not be confined yet.
    pub fn take_locks(&self) -> Result<(), Error> {
        let mut devices = self.0.bus.virtio.iter();
        Ok(devices.try_for_each(|device| device.take_up())?)
    }

    /// Takes again the locks that a paused guest let go of. If that fails it can stay paused.
    pub fn retake_locks(&self) -> Result<(), Error> {
        let mut devices = self.0.bus.virtio.iter();
        Ok(devices.try_for_each(|device| device.ask_to_take_up())?)
    }

    /// Waits until the host has the writes that the guest has queued. False if a file system has
    /// not taken them within seconds. A pause, and the VM's end, wait for them too.
    pub fn flush_writes(&self) -> bool {
        self.0.bus.virtio[0].flush_writes()
    }

    /// Describes the queued changes to files that the host has refused since the last call.
    pub fn take_lost_changes(&self) -> Vec<String> {
        let files = self
            .devices()
            .find(|(name, _)| Some(name) == VIRTIO_DEVICES.last());
        files.map_or(Vec::new(), |(_, device)| {
            device.with(|fs: &mut Fs| fs.take_lost_changes())
        })
    }

    /// Waits for the end. By then every vsock connection is closed.
    pub fn wait(&self) -> Exit {
        Exit {
            reason: self.0.ending.wait(),
            kernel_log: self.kernel_log(),
        }
    }

    /// Readable from the moment that [`wait`](Self::wait) would return.
    pub fn exit_fd(&self) -> BorrowedFd<'_> {
        self.0.ending.completed_fd()
    }

    /// Ends the VM, whatever the guest is doing.
    pub fn stop(&self) {
        self.0.ending.begin(ExitReason::Stopped);
    }

    /// The last 64 KiB of the console. All but printable ASCII, tabs and
    /// newlines is escaped.
    pub fn kernel_log(&self) -> String {
        lock(&self.0.bus.console).log()
    }

    /// Connects to a vsock port of the guest. If the guest refuses, the stream ends.
    pub fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let transport = &self.0.bus.virtio[usize::from(NIC_SLOTS)];
        transport.with(|vsock: &mut Vsock| vsock.connect(ours, port))?;
        Ok(theirs)
    }

    fn disk_slots(&self) -> &[Arc<Transport>] {
        self.0
            .bus
            .virtio
            .get(VIRTIO_DEVICES.len()..)
            .unwrap_or_default()
    }

    /// Fills a disk slot, and returns its number. The guest then binds its virtio-mmio driver to it.
    pub fn attach_disk(&self, disk: Disk) -> Result<u8, Error> {
        let is_free = |slot: &Arc<Transport>| {
            !slot.has_driver() && slot.with(|it: &mut Block| it.0.is_none())
        };
        let slots = self.disk_slots();
        let slot = slots.iter().position(is_free).ok_or_else(|| {
            Error::Config(match slots.len() {
                0 => "this VM was started without room for block devices".into(),
                most => format!("a VM has at most {most} block devices"),
            })
        })?;
        let registers = virtio_address(VIRTIO_DEVICES.len() + slot);
        doorbells::wire(&self.0.kvm, registers, &slots[slot])?;
        slots[slot].with(|block: &mut Block| block.0 = Some(disk));
        Ok(slot as u8)
    }

    /// Closes a slot's disk. If the guest still drives it, its requests fail.
    pub fn detach_disk(&self, slot: u8) {
        if let Some(slot) = self.disk_slots().get(usize::from(slot)) {
            slot.with(|block: &mut Block| block.0 = None);
        }
    }

    /// Fails if the VM has a device that cannot be saved.
    pub(crate) fn check_disks(&self) -> Result<(), Error> {
        let is_used = |slot: &&Arc<Transport>| slot.with(|it: &mut Block| it.0.is_some());
        let mut used = self.disk_slots().iter().filter(is_used);
        Ok(used.try_for_each(|slot| slot.save().map(drop))?)
    }
}
