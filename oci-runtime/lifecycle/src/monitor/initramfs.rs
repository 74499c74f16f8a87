//! Packs guest-init as the only file of a cpio archive.

pub fn with_init(init: &[u8]) -> Vec<u8> {
    let mut archive = Vec::with_capacity(init.len() + 512);
    add_header(
        &mut archive,
        "init",
        libc::S_IFREG | 0o755,
        init.len() as u64,
    );
    archive.extend_from_slice(init);
    pad(&mut archive);
    add_header(&mut archive, "TRAILER!!!", 0, 0);
    archive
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
    pad(archive);
}

fn pad(archive: &mut Vec<u8>) {
    archive.resize(archive.len().next_multiple_of(4), 0);
}
