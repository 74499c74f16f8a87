//! The C core against iced-x86, and the `abom` tool as a user runs it.

mod cli;
mod decoder;
mod fuzz;
mod oracle;
mod stubs;

use std::path::Path;

/// Programs that every machine with a Rust toolchain has: this test, and the libraries it maps.
fn real_binaries() -> Vec<Vec<u8>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let code = maps.lines().filter(|line| line.contains(" r-xp "));
    let paths = code.filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let files: Vec<_> = paths.map(|path| std::fs::read(path).unwrap()).collect();
    assert!(files.len() >= 2, "no C library in:\n{maps}");
    files
}

/// Bytes that are instructions more often than uniform ones would be.
fn likely_code(random: &mut runxc_fuzz::Input, len: usize) -> Vec<u8> {
    let common = b"\x0f\x48\x4c\x41\x66\xf2\xf3\x64\x05\x04\x25\xc3\x50\x90\x74\x85\x89\xff";
    let byte = |_| match random.u8(..3) {
        0 => common[random.usize(..common.len())],
        _ => random.u8(..),
    };
    (0..len).map(byte).collect()
}
