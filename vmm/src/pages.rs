//! Sets of the guest's pages. A page's number counts RAM only, and so skips the device hole.

use std::ops::Range;

use vm_memory::GuestAddress;

use crate::layout::{ABOVE_HOLE, DEVICE_HOLE, PAGE};

/// The first page above the hole.
pub const FIRST_HIGH: u64 = DEVICE_HOLE / PAGE;

pub fn address_of(page: u64) -> GuestAddress {
    GuestAddress(match page.checked_sub(FIRST_HIGH) {
        Some(high) => ABOVE_HOLE + high * PAGE,
        None => page * PAGE,
    })
}

pub fn number_of(address: u64) -> u64 {
    match address.checked_sub(ABOVE_HOLE) {
        Some(high) => FIRST_HIGH + high / PAGE,
        None => address / PAGE,
    }
}

/// Cuts a range of pages into those that are adjacent in the host's memory too.
pub fn within_regions(pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let low = pages.start..pages.end.min(FIRST_HIGH);
    let high = pages.start.max(FIRST_HIGH)..pages.end;
    [low, high].into_iter().filter(|range| !range.is_empty())
}

#[derive(Debug, PartialEq)]
pub struct PageSet(Vec<u64>);

impl PageSet {
    /// An empty set, for this many pages.
    pub fn new(pages: u64) -> Self {
        Self(vec![0; pages.div_ceil(64) as usize])
    }

    pub fn insert(&mut self, Range { mut start, end }: Range<u64>) {
        while start < end
            && let Some(word) = self.0.get_mut((start / 64) as usize)
        {
            let count = (end - start).min(64 - start % 64);
            *word |= u64::MAX >> (64 - count) << (start % 64);
            start += count;
        }
    }

    /// Adds the pages of a buffer that lies in RAM.
    pub fn insert_buffer(&mut self, address: u64, len: u64) {
        if len > 0 {
            self.insert(number_of(address)..number_of(address + len - 1) + 1);
        }
    }

    /// Adds a bitmap whose first bit is page `first`, a multiple of 64.
    pub fn insert_bitmap(&mut self, first: u64, bitmap: &[u64]) {
        let words = self.0.iter_mut().skip((first / 64) as usize);
        words.zip(bitmap).for_each(|(word, more)| *word |= more);
    }

    /// Moves all of `other`'s pages here.
    pub fn absorb(&mut self, other: &mut Self) {
        self.insert_bitmap(0, &other.0);
        other.0.fill(0);
    }

    pub fn contains(&self, page: u64) -> bool {
        let word = self.0.get((page / 64) as usize);
        word.is_some_and(|word| word >> (page % 64) & 1 != 0)
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// Removes and returns the lowest page. None may lie below `from`.
    pub fn pop(&mut self, from: u64) -> Option<u64> {
        let mut words = (from / 64..).zip(self.0.get_mut((from / 64) as usize..)?);
        let (index, word) = words.find(|(_, word)| **word != 0)?;
        let bit = word.trailing_zeros();
        *word &= *word - 1;
        Some(index * 64 + u64::from(bit))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use runxc_fuzz as fuzz;

    use super::*;

    #[test]
    fn a_set_gives_back_what_was_put_in() {
        fuzz::run(50, |rng| {
            let (mut set, mut model) = (PageSet::new(512), BTreeSet::new());
            for _ in 0..rng.u8(..5) {
                let start = rng.u64(..512);
                let range = start..rng.u64(start..600);
                model.extend(range.clone().filter(|&page| page < 512));
                set.insert(range);
            }
            assert_eq!(set.count(), model.len() as u64);
            let mut from = 0;
            for page in model {
                assert!(set.contains(page));
                assert_eq!(set.pop(from), Some(page));
                from = page;
            }
            assert_eq!(set.pop(0), None);
        });
    }

    #[test]
    fn numbers_skip_the_hole() {
        assert_eq!(address_of(FIRST_HIGH + 1).0, ABOVE_HOLE + PAGE);
        assert_eq!(number_of(ABOVE_HOLE + PAGE), FIRST_HIGH + 1);
        let parts: Vec<_> = within_regions(5..FIRST_HIGH + 2).collect();
        assert_eq!(parts, [5..FIRST_HIGH, FIRST_HIGH..FIRST_HIGH + 2]);
    }
}
