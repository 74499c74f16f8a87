//! A batch is a run of pieces. Each has a kind and a length of 32 bits, a page number of 64, all
//! little-endian, and then that many bytes.

use super::delta;
use super::sections::Format;
use crate::memory::PAGE;
use crate::state::StateError;

/// In bytes.
pub const MAX_BATCH: usize = 1 << 20;
pub const HEADER_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece<'a> {
    /// What the guest knows of its CPUs. It comes first, so that an unfit host can say so early.
    Processor(&'a [u8]),
    Page(u64, &'a [u8]),
    /// A page that was given out before, and now holds only zeros.
    Zeros(u64),
    /// The next part of the state of vCPUs and devices.
    State(Format, &'a [u8]),
    End,
    /// A page that has this number in the reader's dictionary. No VM takes it.
    Known(u64, u32),
    /// The lines in which a page differs from what the reader has.
    Changed(u64, &'a [u8]),
    /// The lines in which it differs from zeros.
    Sparse(u64, &'a [u8]),
}

impl Piece<'_> {
    pub fn append_to(self, batch: &mut Vec<u8>) {
        let number;
        let (kind, page, bytes): (u32, u64, &[u8]) = match self {
            Self::Processor(bytes) => (1, 0, bytes),
            Self::Page(page, bytes) => (2, page, bytes),
            Self::Zeros(page) => (3, page, &[]),
            Self::State(Format::V1, bytes) => (4, 0, bytes),
            Self::State(Format::V2, bytes) => (6, 0, bytes),
            Self::End => (5, 0, &[]),
            Self::Changed(page, lines) => (8, page, lines),
            Self::Sparse(page, lines) => (9, page, lines),
            Self::Known(page, known) => {
                number = known.to_le_bytes();
                (7, page, &number)
            }
        };
        batch.extend(kind.to_le_bytes());
        batch.extend((bytes.len() as u32).to_le_bytes());
        batch.extend(page.to_le_bytes());
        batch.extend_from_slice(bytes);
    }
}

pub fn damaged() -> StateError {
    StateError::Damaged("the stream")
}

/// The pieces of a batch for a VM of this many pages.
pub fn parse(mut batch: &[u8], pages: u64) -> Result<Vec<Piece<'_>>, StateError> {
    let mut pieces = Vec::new();
    while !batch.is_empty() {
        let (header, rest) = batch.split_first_chunk().ok_or_else(damaged)?;
        let header = u128::from_le_bytes(*header);
        let (kind, len, page) = (header as u32, (header >> 32) as u32, (header >> 64) as u64);
        let (bytes, rest) = rest.split_at_checked(len as usize).ok_or_else(damaged)?;
        pieces.push(match (kind, u64::from(len)) {
            _ if page >= pages => return Err(damaged()),
            (1, _) => Piece::Processor(bytes),
            (2, PAGE) => Piece::Page(page, bytes),
            (3, 0) => Piece::Zeros(page),
            (4, _) => Piece::State(Format::V1, bytes),
            (6, _) => Piece::State(Format::V2, bytes),
            (5, 0) if rest.is_empty() => Piece::End,
            (7, 4) => Piece::Known(
                page,
                u32::from_le_bytes(*bytes.first_chunk().ok_or_else(damaged)?),
            ),
            (8, _) if delta::is_whole(bytes) => Piece::Changed(page, bytes),
            (9, _) if delta::is_whole(bytes) => Piece::Sparse(page, bytes),
            _ => return Err(damaged()),
        });
        batch = rest;
    }
    Ok(pieces)
}
