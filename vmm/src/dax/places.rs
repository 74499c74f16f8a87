//! Which part of the window each file has, and how much the guest may ask for.

use std::ops::Range;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::layout::{ABOVE_HOLE, DAX_WINDOW, DAX_WINDOW_SIZE, PAGE};
use crate::pages;
use crate::state::StateError;

const MAX_FILES: usize = 1024;
const MAX_SHARED_BYTES: u64 = 256 << 20;
/// The host's cache of shared files comes on top of the guest's memory, and the VM's cgroup has
/// about this much to spare.
const GUEST_BYTES_PER_SHARED_BYTE: u64 = 4;
const MIN_SHARED_EXTENT: u64 = 256 << 10;
/// The host's page tables for all of the high part come to a quarter of the guest's memory.
const HIGH_BYTES_PER_GUEST_BYTE: u64 = 64;
const HIGH_ALIGNMENT: u64 = 1 << 30;
/// Nearly every host has so many, and so can restore the guest.
const MAX_ADDRESS_BITS: u32 = 39;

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

/// What the guest asks for.
#[derive(Clone, Copy)]
pub struct Need {
    pub node: u64,
    pub usage: Usage,
    /// The file's size, in whole pages.
    pub len: u64,
    /// A copy would not do, so the high part may serve.
    pub is_any_size: bool,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub extent: Extent,
    /// None once the guest cannot use it.
    pub usage: Option<Usage>,
    /// The part that the guest may use: the file's size when it last asked, in whole pages.
    pub offered: u64,
}

pub struct Places {
    /// A place is the guest's until it gives it up, even if no file is there any more.
    pub by_node: foldhash::HashMap<u64, Place>,
    /// The offsets of the window's part above RAM.
    pub high: Range<u64>,
    /// In the low part.
    max_shared_bytes: u64,
}

impl Extent {
    pub fn end(self) -> u64 {
        self.offset + self.len
    }

    fn is_low(self) -> bool {
        self.offset < DAX_WINDOW_SIZE
    }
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
    pub fn new(guest_memory: u64, address_bits: u32, has_high_part: bool) -> Self {
        let ram_end = pages::address_of(guest_memory / PAGE).0.max(ABOVE_HOLE);
        let start = ram_end.next_multiple_of(HIGH_ALIGNMENT);
        let end = (start + guest_memory / PAGE * PAGE * HIGH_BYTES_PER_GUEST_BYTE)
            .min(1 << address_bits.min(MAX_ADDRESS_BITS));
        Self {
            by_node: foldhash::HashMap::default(),
            high: match has_high_part {
                true => start - DAX_WINDOW..end.max(start) - DAX_WINDOW,
                false => DAX_WINDOW_SIZE..DAX_WINDOW_SIZE,
            },
            max_shared_bytes: MAX_SHARED_BYTES.min(guest_memory / GUEST_BYTES_PER_SHARED_BYTE),
        }
    }

    /// Files that are only read leave half of each limit to those that are written.
    fn admits(&self, need: Need, is_low: bool) -> bool {
        let share = match need.usage {
            Usage::Program => return is_low,
            Usage::SharedReading => 2,
            Usage::SharedWriting => 1,
        };
        let others = (self.by_node.iter())
            .filter(|(node, place)| {
                **node != need.node && place.usage.is_some_and(Usage::is_shared)
            })
            .map(|(_, place)| place);
        let low = others.clone().filter(|place| place.extent.is_low());
        let low_bytes = need.len + low.map(|place| place.offered).sum::<u64>();
        (others.count() + 1) * share <= MAX_FILES / 2
            && match is_low {
                true => low_bytes <= self.max_shared_bytes / share as u64,
                false => need.is_any_size,
            }
    }

    pub fn find_room(&self, need: Need) -> Result<Extent, Errno> {
        if self.by_node.contains_key(&need.node) {
            return Err(Errno::EXIST);
        }
        [(0..DAX_WINDOW_SIZE, true), (self.high.clone(), false)]
            .into_iter()
            .filter(|&(_, is_low)| self.by_node.len() < MAX_FILES && self.admits(need, is_low))
            .find_map(|(part, _)| self.first_gap(part, need.usage.room_for(need.len)))
            .ok_or(Errno::NOSPC)
    }

    fn first_gap(&self, part: Range<u64>, len: u64) -> Option<Extent> {
        let all = self.by_node.values().map(|place| place.extent);
        let mut taken = Vec::from_iter(all.filter(|extent| part.contains(&extent.offset)));
        taken.sort_by_key(|extent| extent.offset);
        let mut offset = part.start;
        for extent in taken {
            if extent.offset - offset >= len {
                break;
            }
            offset = extent.end();
        }
        (len <= part.end - offset).then_some(Extent { offset, len })
    }

    /// Offers more of a shared file, if its place is still good for that.
    pub fn grow(&mut self, need: Need) -> Option<Extent> {
        let place = *self.by_node.get(&need.node)?;
        let fits = need.len == place.offered
            || ((place.offered..=place.extent.len).contains(&need.len)
                && self.admits(need, place.extent.is_low()));
        (fits && need.usage.is_shared() && place.usage == Some(need.usage)).then(|| {
            let offered = need.len;
            self.by_node.insert(need.node, Place { offered, ..place });
            place.extent
        })
    }

    /// Returns where the last place ends.
    pub fn restore(&mut self, mut extents: Vec<(u64, Extent)>) -> Result<u64, StateError> {
        let damaged = || StateError::Damaged("the DAX window");
        if extents.len() > MAX_FILES {
            return Err(damaged());
        }
        extents.sort_by_key(|(_, extent)| extent.offset);
        let mut end = 0;
        for &(_, Extent { offset, len }) in &extents {
            let is_sound = offset >= end && len > 0 && (offset | len).is_multiple_of(PAGE);
            end = offset
                .checked_add(len)
                .filter(|_| is_sound)
                .ok_or_else(damaged)?;
            if end > DAX_WINDOW_SIZE && offset < self.high.start {
                return Err(damaged());
            }
        }
        if end > self.high.end {
            let reason = "the saved guest has a large shared mapping, \
                and this VM has too little address space for it";
            return Err(StateError::Unfit(reason.into()));
        }
        let empty = |extent| Place {
            extent,
            usage: None,
            offered: 0,
        };
        let places = extents.into_iter();
        self.by_node = places.map(|(node, extent)| (node, empty(extent))).collect();
        Ok(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_high_part_lies_between_ram_and_the_last_address() {
        for (memory, bits, start, end) in [(2, 46, 4, 132), (5, 36, 6, 64), (16, 46, 17, 512)] {
            let high = Places::new(memory * GIB, bits, true).high;
            let found = [high.start, high.end].map(|offset| DAX_WINDOW + offset);
            assert_eq!(found, [start * GIB, end * GIB]);
        }
        assert!(Places::new(600 * GIB, 46, true).high.is_empty());
    }

    #[test]
    fn the_largest_file_is_refused() {
        let need = Need {
            node: 1,
            usage: Usage::SharedReading,
            len: 1 << 63,
            is_any_size: true,
        };
        assert_eq!(
            Places::new(GIB, 46, true).find_room(need),
            Err(Errno::NOSPC)
        );
    }

    #[test]
    fn a_saved_place_lies_within_one_part() {
        let mut places = Places::new(GIB, 46, true);
        let high = places.high.clone();
        for (end, is_sound) in [
            (DAX_WINDOW_SIZE, true),
            (DAX_WINDOW_SIZE + PAGE, false),
            (high.start + PAGE, false),
            (high.start + 2 * PAGE, true),
            (high.end, true),
            (high.end + PAGE, false),
        ] {
            let (offset, len) = (end - 2 * PAGE, 2 * PAGE);
            let restored = places.restore(vec![(1, Extent { offset, len })]);
            assert_eq!(restored.ok(), is_sound.then_some(end));
        }
        let (offset, len) = (high.start, PAGE);
        let limited = Places::new(GIB, 46, false).restore(vec![(1, Extent { offset, len })]);
        assert!(matches!(limited, Err(StateError::Unfit(_))));
    }
}
