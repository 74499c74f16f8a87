//! Packs guest-init as the only file of a cpio archive.

use runxc_vmm::InitramfsPart;

const HEADER_LEN: usize = 110;
const PAGE: usize = 4096;

pub fn with_init(init: InitramfsPart) -> Vec<InitramfsPart> {
    // X-LibOS need not copy contents that start at a page, so NULs fill the name up to there.
    let name = format!("{:\0<1$}", "init", PAGE - HEADER_LEN - 1);
    let start = header(&name, libc::S_IFREG | 0o755, init.size());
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

#[test]
fn the_contents_start_at_a_page() {
    let parts = with_init(InitramfsPart::Bytes(b"ELF".as_slice().into()));
    let sizes: Vec<_> = parts.iter().map(InitramfsPart::size).collect();
    assert_eq!(sizes, [4096, 3, 1, 124]);
}
