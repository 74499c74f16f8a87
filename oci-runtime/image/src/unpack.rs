//! Unpacks one layer into an empty directory, within a limit and never outside it.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rustix::fs::{XattrFlags, lsetxattr};
use tar::{Archive, Entry, EntryType};

use crate::digest::{Digest, Hashing};
use crate::manifest::Stream;

/// Is in each directory that the layer lists, and has its time. Any other keeps the owner and the
/// mode that a lower layer gave it.
pub const LISTED: &str = ".wh..wh.listed";
/// What a file or a directory counts for, beside its contents.
const INODE_COST: u64 = 4096;
/// The tar crate keeps long names and attributes in memory.
const MAX_HEADERS: u64 = 1 << 20;
const ATTRIBUTE: &[u8] = b"SCHILY.xattr.";

pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// An archive of Docker's gives no media types.
    pub fn of(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Zstd,
            _ => Self::None,
        }
    }
}

pub fn decompress<'a>(mut source: impl BufRead + 'a) -> io::Result<Stream<'a>> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    let (kind, source) = (
        Compression::of(&start),
        io::Cursor::new(start).chain(source),
    );
    Ok(match kind {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(source)?),
    })
}

/// The bytes that may still be read or written.
pub struct Allowance {
    left: Cell<u64>,
    excess: &'static str,
}

struct Charged<'a, R>(&'a Allowance, R);

impl Allowance {
    pub fn new(left: u64) -> Self {
        Self {
            left: left.into(),
            excess: "it is larger than `max_image`",
        }
    }

    fn spend(&self, bytes: u64) -> io::Result<()> {
        let left = self.left.get().checked_sub(bytes);
        self.left.set(left.ok_or(io::Error::other(self.excess))?);
        Ok(())
    }

    pub fn charge<'a>(&'a self, source: impl Read + 'a) -> impl Read + 'a {
        Charged(self, source)
    }
}

impl<R: Read> Read for Charged<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.1.read(buffer)?;
        self.0.spend(len as u64).map(|()| len)
    }
}

/// Returns the digest of the decompressed layer. Whiteouts stay as the files that they are.
pub fn unpack(layer: impl BufRead, dir: &Path, allowance: &Allowance) -> Result<Digest> {
    let mut plain = Hashing::new(allowance.charge(decompress(layer)?));
    let headers = Allowance {
        left: MAX_HEADERS.into(),
        excess: "a name or an attribute is too long",
    };
    let mut archive = Archive::new(headers.charge(&mut plain));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    let mut previous = PathBuf::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        headers.left.set(u64::MAX);
        let added = add(&mut entry, &path, dir, &mut previous, allowance);
        added.with_context(|| format!("cannot unpack {:.200?}", path.to_string_lossy()))?;
        io::copy(&mut entry, &mut io::sink())?;
        headers.left.set(MAX_HEADERS);
    }
    drop(archive);
    Ok(plain.finish()?)
}

fn add(
    entry: &mut Entry<impl Read>,
    path: &Path,
    dir: &Path,
    previous: &mut PathBuf,
    allowance: &Allowance,
) -> Result<()> {
    let climbs = path.components().any(|part| part == Component::ParentDir);
    ensure!(!climbs, "it leads out of the image");
    let is_name = |part: &Component| matches!(part, Component::Normal(_));
    let path: PathBuf = path.components().filter(is_name).collect();
    let kind = entry.header().entry_type();
    // The guest makes its own devices, and a link to a FIFO would join the images that share it.
    let is_special = matches!(kind, EntryType::Char | EntryType::Block | EntryType::Fifo);
    if is_special || kind.is_pax_global_extensions() {
        return Ok(());
    }
    let shared = path.iter().zip(previous.iter()).take_while(|(a, b)| a == b);
    let new_names = path.iter().count() - shared.count();
    let holes = if kind.is_gnu_sparse() {
        entry.size()
    } else {
        0
    };
    allowance.spend(holes.saturating_add(new_names as u64 * INODE_COST))?;
    entry.unpack_in(dir)?;
    let place = dir.join(&path);
    *previous = path;
    // That has checked that the place's parent is inside the directory.
    let made = place.symlink_metadata()?;
    if made.is_dir() {
        // Only if it is listed twice does the mark exist.
        if let Ok(mark) = File::create_new(place.join(LISTED)) {
            let time = Duration::from_secs(entry.header().mtime()?);
            mark.set_modified(UNIX_EPOCH.checked_add(time).unwrap_or(UNIX_EPOCH))?;
        }
    } else if made.is_file() {
        set_attributes(entry, &place)?;
    }
    Ok(())
}

/// The others would speak to the host's overlayfs, or to its security modules.
fn set_attributes(entry: &mut Entry<impl Read>, file: &Path) -> Result<()> {
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let name = record
            .key_bytes()
            .strip_prefix(ATTRIBUTE)
            .unwrap_or_default();
        let is_users = name.starts_with(b"user.") && !name.starts_with(b"user.overlay.");
        if is_users || name == b"security.capability" {
            match lsetxattr(file, name, record.value_bytes(), XattrFlags::empty()) {
                Err(rustix::io::Errno::NOTSUP) if is_users => {}
                set => set.context("cannot set an extended attribute")?,
            }
        }
    }
    Ok(())
}
