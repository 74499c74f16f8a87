//! What must hold of the core's answers, judged by iced-x86.

use abom::patcher::{self, JUMP_LEN, Kind, Patch, STUB_LEN, STUB_RETURN, SYSCALL_LEN, Site};
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Register};

const ENTRY: u64 = 0xffff_ffff_8100_0000;

fn decode(code: &[u8], ip: u64) -> Instruction {
    Decoder::with_ip(64, code, ip, DecoderOptions::NONE).decode()
}

/// Returns whether the core accepts the first instruction of `code`.
pub fn check_decoding(code: &[u8]) -> bool {
    let Ok(ours) = patcher::Instruction::decode(code) else {
        return false;
    };
    let bytes = &code[..usize::from(ours.len)];
    for vendor in [DecoderOptions::NONE, DecoderOptions::AMD] {
        let mut decoder = Decoder::new(64, code, vendor);
        let theirs = decoder.decode();
        assert!(!theirs.is_invalid(), "{bytes:02x?} is invalid");
        assert!(!theirs.is_privileged(), "{bytes:02x?} is privileged");
        assert_eq!(theirs.len(), bytes.len(), "{bytes:02x?}");

        let kind = match theirs.flow_control() {
            FlowControl::Next => Kind::Plain,
            FlowControl::ConditionalBranch => Kind::Branch,
            FlowControl::UnconditionalBranch => Kind::Jump,
            FlowControl::Return | FlowControl::IndirectBranch => Kind::Leave,
            other => panic!("{bytes:02x?} is a {other:?}"),
        };
        assert_eq!(ours.kind(), kind, "{bytes:02x?}");

        let offsets = decoder.get_constant_offsets(&theirs);
        let relative = match kind {
            Kind::Branch | Kind::Jump => (offsets.immediate_offset(), offsets.immediate_size()),
            _ if theirs.is_ip_rel_memory_operand() => (offsets.displacement_offset(), 4),
            _ => (0, 0),
        };
        let found = (usize::from(ours.rel_at), usize::from(ours.rel_len));
        assert_eq!(found, relative, "{bytes:02x?}");
    }
    true
}

/// Returns whether the site can be patched at one of the addresses that the core suggests.
pub fn check_site(address: u64, code: &[u8], random: &mut runxc_fuzz::Input) -> bool {
    let Ok(site) = Site::plan(address, code) else {
        return false;
    };
    // The kernel also tries whatever room there is in other sites' pages.
    let anywhere = (0..20).map(|_| address.wrapping_add_signed(random.i32(..).into()) & !63);
    for patch in anywhere.filter_map(|stub| site.place(stub, ENTRY)) {
        check_patch(address, code, &patch);
    }
    let suggested = site.suggestions().find_map(|stub| site.place(stub, ENTRY));
    suggested
        .inspect(|patch| check_patch(address, code, patch))
        .is_some()
}

fn check_patch(address: u64, code: &[u8], patch: &Patch) {
    let stub = patch.stub_address();
    assert_eq!(decode(&patch.jump, address).near_branch_target(), stub);
    check_entry(address, patch);

    let mut patched = [&patch.jump, &code[JUMP_LEN..]].concat();
    patched.resize(40, 0);
    let traps = |at: usize| decode(&patched[at..], 0).is_invalid();
    let in_stub = |ip: u64| decode(&patch.stub[(ip - stub) as usize..], ip);

    let (mut at, mut copy_ip) = (SYSCALL_LEN, in_stub(stub + STUB_RETURN as u64).next_ip());
    while at < JUMP_LEN {
        let ip = address + at as u64;
        let (original, copy) = (decode(&code[at..], ip), in_stub(copy_ip));
        assert_eq!(patch.to_stub(ip), Some(copy_ip));
        assert_eq!(patch.to_program(copy_ip), ip);
        assert_same_effect(&original, &copy);
        assert!(traps(at) || (code[at] == 0xc3 && patched[at] == 0xc3));
        (at, copy_ip) = (at + original.len(), copy.next_ip());

        let flow = original.flow_control();
        if !matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch) {
            // Nothing is known of what follows, so any byte may start an instruction.
            assert!((at..JUMP_LEN).all(traps), "{code:02x?}");
            assert!((at..JUMP_LEN).all(|at| patch.to_stub(address + at as u64).is_none()));
            return;
        }
    }
    let back = in_stub(copy_ip);
    assert_eq!(back.code(), Code::Jmp_rel32_64);
    assert_eq!(back.near_branch_target(), address + at as u64);
    assert_eq!(patch.to_program(copy_ip), address + at as u64);
    assert!(back.next_ip() <= stub + STUB_LEN as u64 - 8);
}

/// The stub sets what SYSCALL would, enters the kernel, and restores RCX afterwards.
fn check_entry(address: u64, patch: &Patch) {
    let stub = patch.stub_address();
    let (after_syscall, resume) = (address + SYSCALL_LEN as u64, stub + STUB_RETURN as u64);
    let pointer = stub + STUB_LEN as u64 - 8;
    let expected = [
        (Code::Lea_r64_m, Register::RCX, after_syscall, address),
        (Code::Lea_r64_m, Register::R11, resume, address),
        (Code::Jmp_rm64, Register::None, pointer, address),
        (Code::Lea_r64_m, Register::RCX, after_syscall, after_syscall),
    ];
    let found = Decoder::with_ip(64, &patch.stub, stub, DecoderOptions::NONE).into_iter();
    let found = found.take(4).map(|one| {
        let (target, place) = (one.ip_rel_memory_address(), patch.to_program(one.ip()));
        (one.code(), one.op0_register(), target, place)
    });
    assert_eq!(found.collect::<Vec<_>>(), expected);
    assert_eq!(patch.stub[STUB_LEN - 8..], ENTRY.to_le_bytes());
}

fn assert_same_effect(original: &Instruction, copy: &Instruction) {
    if original.near_branch_target() != 0 {
        assert_eq!(original.mnemonic(), copy.mnemonic());
        assert_eq!(original.near_branch_target(), copy.near_branch_target());
    } else {
        // This compares RIP-relative operands by the address that they mean.
        assert_eq!(original, copy);
    }
}
