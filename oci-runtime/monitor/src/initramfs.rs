//! Packs guest-init as the only file of a cpio archive.

use runxc_vmm::InitramfsPart;

pub fn with_init(init: InitramfsPart) -> Vec<InitramfsPart> {
    let start = header("init", libc::S_IFREG | 0o755, init.size());
    let trailer = header("TRAILER!!!", 0, 0);
    let padding = vec![0; (init.size().next_multiple_of(4) - init.size()) as usize];
    let bytes = |bytes: Vec<u8>| InitramfsPart::Bytes(bytes.into());
    vec![bytes(start), init, bytes(padding), bytes(trailer)]
}

fn header(name: &str, mode: u32, size: u64) -> Vec<u8> {
    let (inode, links, name_size) = (1, 1, name.len() as u64 + 1);
    let mut header = b"070701".to_vec();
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
        header.extend(format!("{field:08x}").bytes());
    }
    header.extend(name.bytes().chain([0]));
    header.resize(header.len().next_multiple_of(4), 0);
    header
}
