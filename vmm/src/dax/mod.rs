//! The DAX window: guest addresses that lead to the host's page cache. Its low part lies in the
//! device hole, and its high part above RAM. Offsets in both count from the low part's start.

mod places;
mod slots;

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::{io, ptr};

use kvm_ioctls::VmFd;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

pub use self::places::{Extent, Need, Usage};
use self::places::{Place, Places};
use self::slots::Slots;
use crate::error::{During, Error};
use crate::state::StateError;
use crate::sync::lock;

const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const NO_HOLE: &str = "the guest could read whatever the monitor maps into a hole in the window";

/// Whether a guest maps programs and shared files from the host's page cache, in place of a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Dax {
    #[default]
    Off,
    On,
    /// The same as `Off`, but it can restore a guest that had it on.
    NoNewFiles,
}

pub struct DaxWindow {
    base: usize,
    len: usize,
    takes_files: bool,
    table: Mutex<Table>,
    /// Held while a place is cleared, so that it is not cleared again after it has been given away.
    unmapping: Mutex<()>,
    slots: Mutex<Option<Slots>>,
}

struct Table {
    places: Places,
    /// How many the guest has given up.
    unmapped: u64,
    /// The shared files that have changed, and so may have shrunk.
    changed: foldhash::HashSet<u64>,
}

impl DaxWindow {
    pub fn new(dax: Dax, guest_memory: u64, address_bits: u32) -> Result<Option<Arc<Self>>, Error> {
        if dax == Dax::Off {
            return Ok(None);
        }
        // A limit on address space is unlikely to have room for the high part.
        let has_high_part = getrlimit(Resource::As).current.is_none();
        let places = Places::new(guest_memory, address_bits, has_high_part);
        let len = places.high.end as usize;
        // SAFETY: makes a new reservation.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), UNBACKED) };
        let base = base.map_err(io::Error::from).during("map the DAX window")?;
        Ok(Some(Arc::new(Self {
            base: base.expose_provenance(),
            len,
            takes_files: dax == Dax::On,
            table: Mutex::new(Table {
                places,
                unmapped: 0,
                changed: foldhash::HashSet::default(),
            }),
            unmapping: Mutex::default(),
            slots: Mutex::default(),
        })))
    }

    /// # Safety
    ///
    /// No vCPU of the VM may run once the window has been dropped.
    pub unsafe fn register(&self, vm: Arc<VmFd>) -> Result<(), Error> {
        let high = lock(&self.table).places.high.clone();
        // SAFETY: the caller keeps it mapped.
        let slots = unsafe { Slots::new(vm, self.base as u64, high) };
        *lock(&self.slots) = Some(slots.during("give the VM its DAX window")?);
        Ok(())
    }

    fn cover(&self, end: u64) -> io::Result<()> {
        let mut slots = lock(&self.slots);
        Ok(slots.as_mut().map_or(Ok(()), |slots| slots.cover(end))?)
    }

    pub fn address_of(&self, extent: Extent) -> *mut libc::c_void {
        ptr::with_exposed_provenance_mut(self.base + extent.offset as usize)
    }

    pub fn takes_files(&self) -> bool {
        self.takes_files
    }

    /// Returns the part of the file's place that the guest may use. `open` is not called if the file
    /// has a place already.
    pub fn map<F: AsFd>(
        &self,
        need: Need,
        open: impl FnOnce() -> io::Result<F>,
    ) -> io::Result<Extent> {
        let Need {
            node, usage, len, ..
        } = need;
        if let Some(extent) = lock(&self.table).places.grow(need) {
            return Ok(Extent { len, ..extent });
        }
        let room = lock(&self.table).places.find_room(need)?.len as usize;
        let (protection, flags) = match usage {
            Usage::Program => (ProtFlags::READ, MapFlags::PRIVATE),
            Usage::SharedReading => (ProtFlags::READ, MapFlags::SHARED),
            Usage::SharedWriting => (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED),
        };
        // A fixed mapping that the file system refuses would leave a hole.
        // SAFETY: makes a new mapping.
        let made = unsafe { mm::mmap(ptr::null_mut(), room, protection, flags, open()?, 0) }?;
        let mut table = lock(&self.table);
        let extent = match table.places.find_room(need) {
            Ok(extent) => extent,
            Err(error) => {
                drop(table);
                // SAFETY: it has just been made.
                unsafe { mm::munmap(made, room) }?;
                return Err(error.into());
            }
        };
        let address = self.address_of(extent);
        // SAFETY: the place lies in the window, which only KVM uses.
        unsafe { mm::mremap_fixed(made, room, room, MremapFlags::MAYMOVE, address) }
            .expect(NO_HOLE);
        let place = Place {
            extent,
            usage: Some(usage),
            offered: len,
        };
        table.places.by_node.insert(node, place);
        drop(table);
        self.cover(extent.end()).inspect_err(|_| self.unmap(node))?;
        Ok(Extent { len, ..extent })
    }

    /// This may be the file's last use, so it can wait for a file system.
    pub fn unmap(&self, node: u64) {
        let _only_one = lock(&self.unmapping);
        if self.empty_place(node).is_some() {
            let mut table = lock(&self.table);
            table.places.by_node.remove(&node);
            table.changed.remove(&node);
            table.unmapped += 1;
        }
    }

    /// The same, but the place stays the guest's until it has found that out.
    pub fn vacate(&self, node: u64) {
        let _only_one = lock(&self.unmapping);
        self.empty_place(node);
    }

    fn empty_place(&self, node: u64) -> Option<()> {
        let extent = lock(&self.table)
            .places
            .by_node
            .get_mut(&node)
            .map(|place| {
                place.usage = None;
                place.extent
            })?;
        let (place, flags) = (self.address_of(extent), UNBACKED | MapFlags::FIXED);
        // SAFETY: as in `map`.
        unsafe { mm::mmap_anonymous(place, extent.len as usize, ProtFlags::empty(), flags) }
            .expect(NO_HOLE);
        Some(())
    }

    /// Makes the guest's next access to the file fail. Beyond the end of a truncated file, KVM
    /// would retry it for ever as an asynchronous page fault.
    pub fn revoke(&self, node: u64) {
        if let Some(place) = lock(&self.table).places.by_node.get_mut(&node) {
            self.revoke_place(place);
        }
    }

    /// For a guest that waits for a page which the host cannot supply, and does not know which.
    pub fn revoke_all(&self) {
        for place in lock(&self.table).places.by_node.values_mut() {
            self.revoke_place(place);
        }
    }

    fn revoke_place(&self, place: &mut Place) {
        if place.usage.take().is_some() {
            let (address, len) = (self.address_of(place.extent), place.extent.len as usize);
            // It fails only for lack of memory, and the guest then reads what the file has now.
            // SAFETY: as in `map`.
            let _ = unsafe { mm::mprotect(address, len, MprotectFlags::empty()) };
        }
    }

    /// Says whether it is now among the [changed](Self::take_changed) files.
    pub fn note_change(&self, node: u64) -> bool {
        let usage = self.usage_of(node);
        if usage == Some(Usage::Program) {
            self.revoke(node);
        }
        usage.is_some_and(Usage::is_shared) && lock(&self.table).changed.insert(node)
    }

    pub fn has_changed(&self) -> bool {
        !lock(&self.table).changed.is_empty()
    }

    /// The shared files whose size must be looked at, each with the part that the guest may use.
    pub fn take_changed(&self) -> Vec<(u64, u64)> {
        let table = &mut *lock(&self.table);
        let offered = |node| Some((node, table.places.by_node.get(&node)?.offered));
        Vec::from_iter(table.changed.drain().filter_map(offered))
    }

    pub fn usage_of(&self, node: u64) -> Option<Usage> {
        lock(&self.table).places.by_node.get(&node)?.usage
    }

    pub fn has(&self, node: u64) -> bool {
        lock(&self.table).places.by_node.contains_key(&node)
    }

    pub fn extents(&self) -> Vec<(u64, Extent)> {
        let places = &lock(&self.table).places.by_node;
        Vec::from_iter(places.iter().map(|(&node, place)| (node, place.extent)))
    }

    /// `None` while the guest has a place. Otherwise a number that changes with each use.
    pub fn idle_since(&self) -> Option<u64> {
        let table = lock(&self.table);
        table.places.by_node.is_empty().then_some(table.unmapped)
    }

    /// Keeps a saved guest's places empty, until it has found that out and given them up.
    pub fn restore(&self, extents: Vec<(u64, Extent)>) -> Result<(), StateError> {
        let end = lock(&self.table).places.restore(extents)?;
        self.cover(end).map_err(|error| {
            StateError::Unavailable(format!("cannot give the VM its DAX window: {error}"))
        })
    }
}

impl Drop for DaxWindow {
    fn drop(&mut self) {
        let base = ptr::with_exposed_provenance_mut(self.base);
        // It fails only for a range that is not aligned.
        // SAFETY: the range is our own mapping, to which no reference exists.
        let _ = unsafe { mm::munmap(base, self.len) };
    }
}
