//! Sends only the changed lines of a page that has been sent before.
//!
//! A delta is a 64-bit mask, and then the 64-byte lines whose bits are set. Most pages of a
//! migration's last pass differ in a few lines, and each byte of that pass is downtime.

use std::collections::{HashMap, VecDeque};

use crate::memory::PAGE;

const LINE: usize = 64;
const MASK_LEN: usize = 8;
/// 8 MiB, which the monitor's cgroup has room for.
const MAX_REMEMBERED: usize = 2048;

pub type Page = [u8; PAGE as usize];
pub const ZEROS: Page = [0; PAGE as usize];

/// What the reader has of the pages that were sent last.
#[derive(Default)]
pub struct History {
    pages: HashMap<u64, Box<Page>>,
    oldest_first: VecDeque<u64>,
    is_closed: bool,
}

impl History {
    /// Replaces `delta` with the way to `new`. Returns true if that starts from what the reader has,
    /// and false if from zeros.
    pub fn encode(&mut self, page: u64, new: &Page, delta: &mut Vec<u8>) -> bool {
        let known = self.pages.get_mut(&page);
        let is_known = known.is_some();
        let old = known.as_deref().map_or(&ZEROS, |old| &**old);
        let mut mask = 0u64;
        delta.clear();
        delta.extend([0; MASK_LEN]);
        let lines = new
            .as_chunks::<LINE>()
            .0
            .iter()
            .zip(old.as_chunks::<LINE>().0);
        for (index, (new, _)) in lines.enumerate().filter(|(_, (new, old))| new != old) {
            mask |= 1 << index;
            delta.extend(new);
        }
        delta[..MASK_LEN].copy_from_slice(&mask.to_le_bytes());
        match known {
            Some(old) => apply(delta, &mut old[..]),
            None => self.remember(page, new),
        }
        is_known
    }

    /// For the last pass, after which nothing is sent.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    fn remember(&mut self, page: u64, content: &Page) {
        if self.is_closed {
            return;
        }
        if self.pages.len() == MAX_REMEMBERED {
            self.oldest_first
                .pop_front()
                .map(|oldest| self.pages.remove(&oldest));
        }
        self.pages.insert(page, Box::new(*content));
        self.oldest_first.push_back(page);
    }
}

pub fn is_whole(delta: &[u8]) -> bool {
    let parts = delta.split_first_chunk();
    parts.is_some_and(|(mask, rest)| {
        u64::from_le_bytes(*mask).count_ones() as usize * LINE == rest.len()
    })
}

/// Each line of a delta that [is whole](is_whole), with its offset in the page.
pub fn lines(delta: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let (mask, rest) = delta.split_first_chunk().unwrap_or((&[0; MASK_LEN], &[]));
    let mask = u64::from_le_bytes(*mask);
    let offsets = (0..64)
        .filter(move |index| mask >> index & 1 != 0)
        .map(|index| index * LINE);
    offsets.zip(rest.chunks(LINE))
}

pub fn apply(delta: &[u8], page: &mut [u8]) {
    for (offset, line) in lines(delta) {
        page[offset..][..LINE].copy_from_slice(line);
    }
}

#[test]
fn the_reader_always_has_what_was_sent_last() {
    runxc_fuzz::run(3, |rng| {
        let mut copies = vec![[ZEROS; 2]; MAX_REMEMBERED + 500];
        let (mut history, mut delta, mut shortest) = (History::default(), Vec::new(), usize::MAX);
        for round in 0..20_000 {
            let page = rng.usize(..copies.len());
            let [writer, reader] = &mut copies[page];
            let at = rng.usize(..writer.len());
            writer[at..]
                .iter_mut()
                .take(rng.usize(..300))
                .for_each(|byte| *byte = rng.u8(..2));
            if round == 15_000 {
                history.close();
            }
            match history.encode(page as u64, writer, &mut delta) {
                true => shortest = shortest.min(delta.len()),
                false => *reader = ZEROS,
            }
            assert!(is_whole(&delta));
            apply(&delta, reader);
            assert!(reader == writer && history.pages.len() <= MAX_REMEMBERED);
        }
        assert_eq!(shortest, MASK_LEN);
    });
}
