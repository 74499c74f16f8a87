//! The decoder agrees with iced-x86 on everything that it accepts.

use abom::patcher::{Instruction, Refusal};
use iced_x86::{Decoder, DecoderOptions};

use crate::oracle::check_decoding;
use crate::{likely_code, real_binaries};

#[test]
fn on_real_binaries() {
    let (mut accepted, mut seen) = (0, 0);
    for file in real_binaries() {
        for text in abom::scan::texts(&file).unwrap() {
            let code = &text.to_segment_end[..text.len];
            for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
                accepted += usize::from(check_decoding(&code[instruction.ip() as usize..]));
                seen += 1;
            }
        }
    }
    assert!(accepted > seen * 3 / 4, "{accepted} of {seen}");
}

#[test]
fn on_every_opcode_and_modrm_byte() {
    let prefixes: [&[u8]; 8] = [
        b"",
        b"\x66",
        b"\xf2",
        b"\xf3",
        b"\x48",
        b"\x41",
        b"\x66\x48",
        b"\x64",
    ];
    let mut accepted = 0;
    for (prefix, escape) in prefixes.iter().flat_map(|p| [(p, &b""[..]), (p, b"\x0f")]) {
        for pair in 0..=u16::MAX {
            let code = [prefix, escape, &pair.to_le_bytes(), &[0x25; 12]].concat();
            accepted += usize::from(check_decoding(&code));
        }
    }
    assert!(accepted > 100_000, "{accepted}");
}

#[test]
fn on_random_bytes_and_their_beginnings() {
    let mut random = runxc_fuzz::Input::with_seed(1);
    let mut accepted = 0;
    for _ in 0..200_000 {
        let code = likely_code(&mut random, 16);
        if check_decoding(&code) {
            let len = usize::from(Instruction::decode(&code).unwrap().len);
            assert!(check_decoding(&code[..len]));
            assert!(Instruction::decode(&code[..len - 1]).is_err());
            accepted += 1;
        }
    }
    assert!(accepted > 50_000, "{accepted}");
}

#[test]
fn what_depends_on_its_address_or_ring_is_refused() {
    let call = b"\xe8\0\0\0\0";
    let too_long = [&[0x2e; 15][..], b"\x90"].concat();
    let cases: [&[u8]; 9] = [
        call,
        b"\xff\xd0",
        b"\x0f\x05",
        b"\xf4",
        b"\xcc",
        b"\x9d",
        b"\x8e\xd0",
        b"\xe2\x00",
        &too_long,
    ];
    for code in cases {
        let refusal = Instruction::decode(code);
        assert_eq!(refusal, Err(Refusal::UnknownInstruction), "{code:02x?}");
    }
}
