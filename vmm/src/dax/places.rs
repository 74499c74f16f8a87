//! Which part of the window each file has, and how much the guest may ask for.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::layout::{DAX_WINDOW_SIZE, PAGE};

const MAX_FILES: usize = 1024;
const MAX_SHARED_BYTES: u64 = 256 << 20;
/// The host's cache of shared files comes on top of the guest's memory, and the VM's cgroup has
/// about this much to spare.
const GUEST_BYTES_PER_SHARED_BYTE: u64 = 4;
const MIN_SHARED_EXTENT: u64 = 256 << 10;

/// A file's place in the window, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    /// It is taken away at any change.
    Program,
    /// These two are taken away only if the file shrinks.
    SharedReading,
    SharedWriting,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub extent: Extent,
    /// None once the guest cannot use it.
    pub usage: Option<Usage>,
    /// The part that the guest may use: the file's size when it last asked, in whole pages.
    pub offered: u64,
}

#[derive(Default)]
pub struct Places {
    /// A place is the guest's until it gives it up, even if no file is there any more.
    pub by_node: foldhash::HashMap<u64, Place>,
    max_shared_bytes: u64,
}

impl Usage {
    pub fn is_shared(self) -> bool {
        self != Self::Program
    }

    /// A shared file gets room to grow, since moving it costs the guest a fault for each page.
    pub fn room_for(self, len: u64) -> u64 {
        match self {
            Self::Program => len,
            _ => len.next_power_of_two().max(MIN_SHARED_EXTENT),
        }
    }
}

impl Places {
    pub fn new(guest_memory: u64) -> Self {
        Self {
            max_shared_bytes: MAX_SHARED_BYTES.min(guest_memory / GUEST_BYTES_PER_SHARED_BYTE),
            ..Self::default()
        }
    }

    /// Files that are only read leave half of each limit to those that are written.
    fn admits(&self, node: u64, usage: Usage, len: u64) -> bool {
        let share = match usage {
            Usage::Program => return true,
            Usage::SharedReading => 2,
            Usage::SharedWriting => 1,
        };
        let others = (self.by_node.iter())
            .filter(|(other, place)| **other != node && place.usage.is_some_and(Usage::is_shared));
        let (count, bytes) = others.fold((1, len), |(count, bytes), (_, place)| {
            (count + 1, bytes + place.offered)
        });
        count * share <= MAX_FILES / 2 && bytes * share as u64 <= self.max_shared_bytes
    }

    pub fn find_room(&self, node: u64, usage: Usage, len: u64) -> Result<Extent, Errno> {
        if self.by_node.contains_key(&node) {
            return Err(Errno::EXIST);
        }
        let mut taken = Vec::from_iter(self.by_node.values().map(|place| place.extent));
        taken.sort_by_key(|extent| extent.offset);
        let (mut offset, room) = (0, usage.room_for(len));
        for extent in taken {
            if extent.offset - offset >= room {
                break;
            }
            offset = extent.offset + extent.len;
        }
        let fits = room <= DAX_WINDOW_SIZE - offset
            && self.by_node.len() < MAX_FILES
            && self.admits(node, usage, len);
        (fits.then_some(Extent { offset, len: room })).ok_or(Errno::NOSPC)
    }

    /// Offers more of a shared file, if its place is still good for that.
    pub fn grow(&mut self, node: u64, usage: Usage, len: u64) -> Option<Extent> {
        let is_admitted = self.admits(node, usage, len);
        let place = self.by_node.get_mut(&node)?;
        let fits = len == place.offered
            || (is_admitted && (place.offered..=place.extent.len).contains(&len));
        (fits && usage.is_shared() && place.usage == Some(usage)).then(|| {
            place.offered = len;
            place.extent
        })
    }

    pub fn restore(&mut self, mut extents: Vec<(u64, Extent)>) -> Option<()> {
        extents.sort_by_key(|(_, extent)| extent.offset);
        let mut end = 0;
        for (_, Extent { offset, len }) in &extents {
            let is_sound = *offset >= end && *len > 0 && (offset | len).is_multiple_of(PAGE);
            end = offset.checked_add(*len).filter(|_| is_sound)?;
        }
        let empty = |extent| Place {
            extent,
            usage: None,
            offered: 0,
        };
        (end <= DAX_WINDOW_SIZE && extents.len() <= MAX_FILES).then(|| {
            let places = extents.into_iter();
            self.by_node = places.map(|(node, extent)| (node, empty(extent))).collect();
        })
    }
}
