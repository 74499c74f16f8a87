//! A patched site and its stub do what the site did.

use abom::patcher::{Refusal, Site};

use crate::oracle::check_site;
use crate::{likely_code, real_binaries};

const LIBRARY_BASE: u64 = 0x7f00_0000_0000;

#[test]
fn at_every_site_of_real_binaries() {
    let mut random = runxc_fuzz::Input::with_seed(2);
    let (mut patched, mut seen) = (0, 0);
    for file in real_binaries() {
        let texts = abom::scan::texts(&file).unwrap();
        for site in abom::scan::scan(&file).unwrap() {
            let text = texts.iter().rfind(|text| text.address <= site.address);
            let text = text.unwrap();
            let code = &text.to_segment_end[(site.address - text.address) as usize..];
            let code = &code[..code.len().min(32)];
            let placed = check_site(LIBRARY_BASE + site.address, code, &mut random);
            assert!(placed || !site.patchable, "{site:?}");
            patched += usize::from(site.patchable);
            seen += 1;
        }
    }
    assert!(seen > 100 && patched > seen * 9 / 10, "{patched} of {seen}");
}

#[test]
fn before_random_instructions() {
    let mut random = runxc_fuzz::Input::with_seed(3);
    let mut patched = 0;
    for _ in 0..50_000 {
        let code = [b"\x0f\x05", &likely_code(&mut random, 24)[..]].concat();
        let address = LIBRARY_BASE + random.u64(..1 << 32);
        patched += usize::from(check_site(address, &code, &mut random));
    }
    assert!(patched > 10_000, "{patched}");
}

#[test]
fn the_jump_must_fit_in_one_page_and_in_the_code() {
    let code = b"\x0f\x05\x48\x89\xc2";
    let refusal = |address, code| Site::plan(address, code).err();
    assert_eq!(refusal(0x1ffb, code), None);
    assert_eq!(refusal(0x1ffc, code), Some(Refusal::CrossesPage));
    assert_eq!(refusal(0x1000, &code[..4]), Some(Refusal::Truncated));
    assert_eq!(refusal(0x1000, &code[1..]), Some(Refusal::NotSyscall));
}
