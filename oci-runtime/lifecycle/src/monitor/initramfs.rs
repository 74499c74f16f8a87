//! Packs guest-init as the only file of a cpio archive.

use runxc_vmm::Piece;

pub fn with_init(init: Piece) -> Vec<Piece> {
    let mut header = Vec::new();
    add_header(&mut header, "init", libc::S_IFREG | 0o755, init.size());
    let mut trailer = Vec::new();
    add_header(&mut trailer, "TRAILER!!!", 0, 0);
    let padding = vec![0; (init.size().next_multiple_of(4) - init.size()) as usize];
    let bytes = |bytes: Vec<u8>| Piece::Bytes(bytes.into());
    vec![bytes(header), init, bytes(padding), bytes(trailer)]
}

fn add_header(archive: &mut Vec<u8>, name: &str, mode: u32, size: u64) {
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
        archive.extend(format!("{field:08x}").bytes());
    }
    archive.extend(name.bytes().chain([0]));
    archive.resize(archive.len().next_multiple_of(4), 0);
}
