//! Mutation fuzzing of the core and the ELF scanner.

use runxc_fuzz as fuzz;

use crate::likely_code;
use crate::oracle::{check_decoding, check_site};

const PAGE: usize = 4096;

/// A page before an unmapped one, so that C's reading past a slice at its end is a crash.
fn guarded_page() -> &'static mut [u8] {
    let (access, kind) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: the mapping is new, checked, and never unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), 2 * PAGE, access, kind, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(start.add(PAGE), PAGE, libc::PROT_NONE), 0);
        std::slice::from_raw_parts_mut(start.cast(), PAGE)
    }
}

#[test]
fn fuzz_patcher() {
    let page = guarded_page();
    let mut last_patched = vec![0x90; 20];
    fuzz::run(100_000, |random| {
        let mut bytes = last_patched.clone();
        let fresh = likely_code(random, 3);
        let at = random.usize(..8);
        bytes.splice(at..at + random.usize(..3), fresh);
        bytes.truncate(20);

        let len = random.usize(..=bytes.len());
        let code = &mut page[PAGE - len - 2..];
        code.copy_from_slice(&[b"\x0f\x05", &bytes[..len]].concat());
        check_decoding(&code[2..]);
        if check_site(random.u64(1 << 32..1 << 47), code, random) {
            last_patched = bytes;
        }
    });
}

#[test]
fn fuzz_elf_scanner() {
    let original = crate::cli::elf_with(b"\xb8\x27\0\0\0\x0f\x05\xc3\x0f\x05\xe8\0\0\0\0", 5);
    let mut scanned = 0;
    fuzz::run(100_000, |random| {
        let mut file = original.clone();
        for _ in 0..random.usize(1..5) {
            let (at, any) = (random.usize(..file.len()), random.u8(..));
            let run = random.usize(1..9).min(file.len() - at);
            file[at..at + run].fill([0, 0xff, any][random.usize(..3)]);
        }
        file.truncate(random.usize(..file.len() * 8));
        if let Ok(sites) = abom::scan::scan(&file) {
            assert!(sites.iter().all(|s| s.patchable == s.reason.is_none()));
            scanned += 1;
        }
    });
    assert!(scanned > 1000, "{scanned}");
}
