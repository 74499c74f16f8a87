//! The choices that make up one case.

use std::ops::{Bound, RangeBounds};

/// Each choice takes as few of the fuzzer's bytes as it can, so that a small change to them is a
/// small change to the case. Once they run out, a seeded generator goes on.
pub struct Input {
    bytes: std::vec::IntoIter<u8>,
    rest: fastrand::Rng,
}

macro_rules! integers {
    ($($kind:ident),+) => {$(
        pub fn $kind(&mut self, range: impl RangeBounds<$kind>) -> $kind {
            let low = match range.start_bound() {
                Bound::Included(&low) => low as i128,
                Bound::Excluded(&low) => low as i128 + 1,
                Bound::Unbounded => $kind::MIN as i128,
            };
            let end = match range.end_bound() {
                Bound::Included(&high) => high as i128 + 1,
                Bound::Excluded(&end) => end as i128,
                Bound::Unbounded => $kind::MAX as i128 + 1,
            };
            assert!(low < end, "an empty range");
            (low + self.below((end - low) as u128) as i128) as $kind
        }
    )+};
}

impl Input {
    integers!(u8, u16, u32, u64, usize, i32, i64);

    pub fn with_seed(seed: u64) -> Self {
        Self {
            bytes: Vec::new().into_iter(),
            rest: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self {
            bytes: Vec::from(bytes).into_iter(),
            rest: fastrand::Rng::with_seed(0),
        }
    }

    fn below(&mut self, count: u128) -> u128 {
        let width = (u128::BITS - (count - 1).leading_zeros()).div_ceil(8) as usize;
        if self.bytes.len() < width {
            return self.rest.u128(..count);
        }
        let bytes = self.bytes.by_ref().take(width).enumerate();
        let value: u128 = bytes.map(|(at, byte)| u128::from(byte) << (8 * at)).sum();
        value % count
    }

    pub fn bool(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn choice<I: ExactSizeIterator>(&mut self, mut items: I) -> Option<I::Item> {
        let last = items.len().checked_sub(1)?;
        items.nth(self.usize(..=last))
    }

    /// Only the start, where the headers are, is the fuzzer's.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (start, rest) = bytes.split_at_mut(bytes.len().min(64));
        start.fill_with(|| self.u8(..));
        self.rest.fill(rest);
    }
}

#[test]
fn choices_follow_the_bytes_and_keep_to_their_ranges() {
    let mut input = Input::from_bytes(&[7, 0x34, 0x12, 3, 255]);
    assert_eq!(
        (input.u8(..5), input.u16(..), input.u8(9..10)),
        (2, 0x1234, 9)
    );
    assert_eq!((input.bool(), input.i64(-2..=2)), (true, -2));
    let later: std::collections::BTreeSet<_> = (0..99).map(|_| input.i32(-1..2)).collect();
    assert_eq!(Vec::from_iter(later), [-1, 0, 1]);
}
