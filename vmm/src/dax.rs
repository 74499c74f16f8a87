//! The DAX window: guest addresses at which the host's files can be read, from the host's page cache.

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::{io, ptr};

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error};
use crate::layout::{DAX_WINDOW, DAX_WINDOW_SIZE, PAGE};
use crate::sync::lock;

/// RAM has those before it.
const KVM_SLOT: u32 = 2;
const MAX_FILES: usize = 1024;
const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const NO_HOLE: &str = "the guest could read whatever the monitor maps into a hole in the window";

/// Whether a guest runs programs from the host's page cache, in place of a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Dax {
    #[default]
    Off,
    On,
    /// The same as `Off`, but it can restore a guest that had it on.
    NoNewFiles,
}

/// A file's place in the window, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

pub struct DaxWindow {
    base: usize,
    takes_files: bool,
    table: Mutex<Table>,
    /// Held while a place is cleared, so that it is not cleared again after it has been given away.
    unmapping: Mutex<()>,
}

#[derive(Default)]
struct Table {
    /// By node. A place is the guest's until it gives it up, even if no file is there any more.
    extents: foldhash::HashMap<u64, Extent>,
    /// How many it has given up.
    unmapped: u64,
}

impl Table {
    fn find_room(&self, len: u64) -> Option<Extent> {
        let mut taken = Vec::from_iter(self.extents.values());
        taken.sort_by_key(|extent| extent.offset);
        let mut offset = 0;
        for extent in taken {
            if extent.offset - offset >= len {
                break;
            }
            offset = extent.offset + extent.len;
        }
        let fits = len <= DAX_WINDOW_SIZE - offset && self.extents.len() < MAX_FILES;
        fits.then_some(Extent { offset, len })
    }
}

impl DaxWindow {
    pub fn new(dax: Dax) -> Result<Option<Arc<Self>>, Error> {
        if dax == Dax::Off {
            return Ok(None);
        }
        let len = DAX_WINDOW_SIZE as usize;
        // SAFETY: makes a new reservation.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), UNBACKED) };
        let base = base.map_err(io::Error::from).during("map the DAX window")?;
        Ok(Some(Arc::new(Self {
            base: base.expose_provenance(),
            takes_files: dax == Dax::On,
            table: Mutex::default(),
            unmapping: Mutex::default(),
        })))
    }

    /// # Safety
    ///
    /// No vCPU of the VM may run once the window has been dropped.
    pub unsafe fn register(&self, vm: &VmFd) -> Result<(), Error> {
        let region = kvm_userspace_memory_region {
            slot: KVM_SLOT,
            flags: KVM_MEM_READONLY,
            guest_phys_addr: DAX_WINDOW,
            memory_size: DAX_WINDOW_SIZE,
            userspace_addr: self.base as u64,
        };
        // SAFETY: it lies between the regions of RAM, and the caller keeps it mapped.
        unsafe { vm.set_user_memory_region(region) }.during("give the VM its DAX window")
    }

    pub fn address_of(&self, extent: Extent) -> *mut libc::c_void {
        ptr::with_exposed_provenance_mut(self.base + extent.offset as usize)
    }

    pub fn takes_files(&self) -> bool {
        self.takes_files
    }

    pub fn map(&self, node: u64, file: &File, size: u64) -> io::Result<Extent> {
        let len = size.checked_next_multiple_of(PAGE);
        let len = len.filter(|&len| len <= DAX_WINDOW_SIZE);
        let (len, anywhere) = (len.ok_or(Errno::NOSPC)? as usize, ptr::null_mut());
        // A fixed mapping that the file system refuses would leave a hole.
        // SAFETY: makes a new mapping.
        let made = unsafe { mm::mmap(anywhere, len, ProtFlags::READ, MapFlags::PRIVATE, file, 0) }?;
        let mut table = lock(&self.table);
        let room = table.find_room(len as u64);
        let Some(extent) = room.filter(|_| !table.extents.contains_key(&node)) else {
            drop(table);
            // SAFETY: it has just been made.
            unsafe { mm::munmap(made, len) }?;
            return Err(Errno::NOSPC.into());
        };
        // SAFETY: the place lies in the window, which only KVM reads.
        unsafe {
            mm::mremap_fixed(
                made,
                len,
                len,
                MremapFlags::MAYMOVE,
                self.address_of(extent),
            )
        }
        .expect(NO_HOLE);
        table.extents.insert(node, extent);
        Ok(extent)
    }

    /// This may be the file's last use, so it can wait for a file system.
    pub fn unmap(&self, node: u64) {
        let _only_one = lock(&self.unmapping);
        let Some(extent) = lock(&self.table).extents.get(&node).copied() else {
            return;
        };
        let (place, flags) = (self.address_of(extent), UNBACKED | MapFlags::FIXED);
        // SAFETY: as in `map`.
        unsafe { mm::mmap_anonymous(place, extent.len as usize, ProtFlags::empty(), flags) }
            .expect(NO_HOLE);
        let mut table = lock(&self.table);
        table.extents.remove(&node);
        table.unmapped += 1;
    }

    /// Makes the guest's next access to the file fail. Beyond the end of a truncated file, KVM
    /// would retry it for ever as an asynchronous page fault.
    pub fn revoke(&self, node: u64) {
        if let Some(&extent) = lock(&self.table).extents.get(&node) {
            let place = self.address_of(extent);
            // It fails only for lack of memory, and the guest then reads what the file has now.
            // SAFETY: as in `map`.
            let _ = unsafe { mm::mprotect(place, extent.len as usize, MprotectFlags::empty()) };
        }
    }

    pub fn has(&self, node: u64) -> bool {
        lock(&self.table).extents.contains_key(&node)
    }

    pub fn extents(&self) -> Vec<(u64, Extent)> {
        Vec::from_iter(lock(&self.table).extents.clone())
    }

    /// `None` while the guest has a place. Otherwise a number that changes with each use.
    pub fn idle_since(&self) -> Option<u64> {
        let table = lock(&self.table);
        table.extents.is_empty().then_some(table.unmapped)
    }

    /// Keeps a saved guest's places empty, until it has found that out and given them up.
    pub fn restore(&self, mut extents: Vec<(u64, Extent)>) -> Option<()> {
        extents.sort_by_key(|(_, extent)| extent.offset);
        let mut end = 0;
        for (_, Extent { offset, len }) in &extents {
            let is_sound = *offset >= end && *len > 0 && (offset | len).is_multiple_of(PAGE);
            end = offset.checked_add(*len).filter(|_| is_sound)?;
        }
        (end <= DAX_WINDOW_SIZE && extents.len() <= MAX_FILES)
            .then(|| lock(&self.table).extents = extents.into_iter().collect())
    }
}

impl Drop for DaxWindow {
    fn drop(&mut self) {
        let base = ptr::with_exposed_provenance_mut(self.base);
        // It fails only for a range that is not aligned.
        // SAFETY: the range is our own mapping, to which no reference exists.
        let _ = unsafe { mm::munmap(base, DAX_WINDOW_SIZE as usize) };
    }
}
