//! Leaves out of a batch the pages that its reader has already, such as a booted kernel's.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::xxh3_128;

use super::Snapshot;
use super::batch::{self, MAX_BATCH, Piece};
use crate::error::{During, Error};
use crate::memory::PAGE;

const MAX_PAGES: usize = 16384;

/// The reader's pages.
#[derive(Default)]
pub struct Dictionary(Vec<[u8; PAGE as usize]>);

/// The writer's index of them. A guest that forges a hash changes only its own memory.
pub struct DictionaryIndex(HashMap<u128, u32>);

impl Dictionary {
    pub fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        let offsets = snapshot.extents().into_iter().flat_map(|(pages, offset)| {
            (0..pages.end - pages.start).map(move |n| offset + n * PAGE)
        });
        let read = |offset| {
            let mut page = [0; PAGE as usize];
            snapshot
                .file
                .read_exact_at(&mut page, offset)
                .during("read a template")
                .map(|()| page)
        };
        offsets
            .take(MAX_PAGES)
            .map(read)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// For [`DictionaryIndex::new`].
    pub fn hashes(&self) -> Vec<u8> {
        self.0
            .iter()
            .flat_map(|page| xxh3_128(page).to_le_bytes())
            .collect()
    }

    /// The batch as it was before it was shortened. `None` if that is the same.
    pub fn expand(&self, short: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let pieces = batch::parse(short, u64::MAX)?;
        if !pieces.iter().any(|piece| matches!(piece, Piece::Known(..))) {
            return Ok(None);
        }
        let mut batch = Vec::with_capacity(MAX_BATCH);
        for piece in pieces {
            match piece {
                Piece::Known(page, number) => Piece::Page(
                    page,
                    self.0.get(number as usize).ok_or_else(batch::damaged)?,
                ),
                piece => piece,
            }
            .append_to(&mut batch);
            if batch.len() > MAX_BATCH {
                return Err(batch::damaged().into());
            }
        }
        Ok(Some(batch))
    }
}

impl DictionaryIndex {
    pub fn new(hashes: &[u8]) -> Self {
        let hashes = hashes
            .as_chunks()
            .0
            .iter()
            .map(|bytes| u128::from_le_bytes(*bytes));
        Self(hashes.zip(0..).collect())
    }

    pub fn shorten(&self, batch: &[u8]) -> Result<Vec<u8>, Error> {
        let mut short = Vec::with_capacity(batch.len());
        for piece in batch::parse(batch, u64::MAX)? {
            let known = match piece {
                Piece::Page(page, bytes) => self
                    .0
                    .get(&xxh3_128(bytes))
                    .map(|&number| Piece::Known(page, number)),
                // The monitor may not read the other host's pages.
                Piece::Known(..) => return Err(batch::damaged().into()),
                _ => None,
            };
            known.unwrap_or(piece).append_to(&mut short);
        }
        Ok(short)
    }
}

#[test]
fn a_batch_is_shortened_by_its_known_pages_and_expands_within_its_limit() {
    let dictionary = Dictionary(vec![[1; PAGE as usize], [2; PAGE as usize]]);
    let (index, mut batch) = (DictionaryIndex::new(&dictionary.hashes()), Vec::new());
    Piece::Page(7, &[2; PAGE as usize]).append_to(&mut batch);
    Piece::Page(8, &[3; PAGE as usize]).append_to(&mut batch);
    let short = index.shorten(&batch).unwrap();
    assert_eq!(batch.len() - short.len(), PAGE as usize - 4);
    assert_eq!(dictionary.expand(&short).unwrap(), Some(batch));
    assert!(
        dictionary.expand(&short.repeat(200)).is_err()
            && Dictionary::default().expand(&short).is_err()
    );
    assert!(index.shorten(&short).is_err());
}
