//! Cuts a file's data into the pieces that are compared and sent. Holes are left out.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_128;

use crate::messages::Piece;
use crate::tree::Found;

const SIZE: u64 = 32 << 10;

/// Up to the size that the file had when it was found.
pub fn read(
    found: &Found,
    mut take: impl FnMut(u64, Piece, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (file, size) = (File::open(found.path())?, found.about.len());
    let (mut buffer, mut offset) = (vec![0; SIZE.min(size) as usize], 0);
    let find = |what| match seek(&file, what) {
        Err(Errno::NXIO) => Ok(size),
        found => found.map(|place| place.min(size)),
    };
    while offset < size {
        offset = find(SeekFrom::Data(offset))?;
        // A hole that has just been made here must not stop the loop from advancing.
        let end = find(SeekFrom::Hole(offset))?.max(offset + 1).min(size);
        while offset < end {
            let wanted = (SIZE - offset % SIZE).min(end - offset) as usize;
            let len = file.read_at(&mut buffer[..wanted], offset)?;
            if len == 0 {
                return Ok(());
            }
            take(
                offset,
                (len as u32, xxh3_128(&buffer[..len])),
                &buffer[..len],
            )?;
            offset += len as u64;
        }
    }
    Ok(())
}
