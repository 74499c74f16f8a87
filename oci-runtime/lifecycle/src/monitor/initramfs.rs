//! Packs guest-init as the only file of a cpio archive.

use std::fs::File;
use std::io::{self, Read, Write};

pub fn with_init(mut init: File) -> io::Result<Vec<u8>> {
    let size = init.metadata()?.len();
    let mut archive = Vec::with_capacity(size as usize + 512);
    add_header(&mut archive, "init", libc::S_IFREG | 0o755, size)?;
    if init.read_to_end(&mut archive)? as u64 != size {
        return Err(io::Error::other("it changed while it was read"));
    }
    pad(&mut archive);
    add_header(&mut archive, "TRAILER!!!", 0, 0)?;
    Ok(archive)
}

fn add_header(archive: &mut Vec<u8>, name: &str, mode: u32, size: u64) -> io::Result<()> {
    let (inode, links, name_size) = (1, 1, name.len() as u64 + 1);
    archive.extend(b"070701");
    for field in [
        inode,
        mode.into(),
        0,
        0,
        links,
        0,
        size,
        0,
        0,
        0,
        0,
        name_size,
        0,
    ] {
        write!(archive, "{field:08x}")?;
    }
    write!(archive, "{name}\0")?;
    pad(archive);
    Ok(())
}

fn pad(archive: &mut Vec<u8>) {
    archive.resize(archive.len().next_multiple_of(4), 0);
}
