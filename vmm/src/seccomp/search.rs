//! The start of each filter, which finds a call by its number in a few steps.
//!
//! On installing a filter, the kernel runs it for every number. Through seccompiler's plain list
//! that would add a tenth to a clone's start.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{BackendError, BpfProgram, sock_filter};

const X86_64: u32 = 0xc000_003e;
// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const GROUP: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Allow,
    /// Left to the program that follows, as are the calls of another architecture.
    Examine,
}

/// A call that is not among `calls` traps.
pub fn by_number(calls: &BTreeMap<u32, Verdict>) -> Result<BpfProgram, BackendError> {
    let calls: Vec<_> = calls.iter().collect();
    let len = 3 + calls.len() + 2 * calls.len().div_ceil(GROUP) + 2;
    let end = u8::try_from(len).map_err(|_| BackendError::FilterTooLarge(len))?;
    let trap = || step(BPF_RET, libc::SECCOMP_RET_TRAP, 0, 0);
    let mut program = vec![
        step(BPF_LD | BPF_W | BPF_ABS, ARCHITECTURE, 0, 0),
        step(BPF_JMP | BPF_JEQ, X86_64, 0, end - 2),
        step(BPF_LD | BPF_W | BPF_ABS, NUMBER, 0, 0),
    ];
    for group in calls.chunks(GROUP) {
        let (&last, _) = group[group.len() - 1];
        program.push(step(BPF_JMP | BPF_JGT, last, group.len() as u8 + 1, 0));
        for &(&call, &verdict) in group {
            let target = end - u8::from(verdict == Verdict::Allow);
            let distance = target - program.len() as u8 - 1;
            program.push(step(BPF_JMP | BPF_JEQ, call, distance, 0));
        }
        program.push(trap());
    }
    program.extend([trap(), step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0)]);
    Ok(program)
}

fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(program: &BpfProgram, architecture: u32, number: u32) -> Option<Verdict> {
        let (mut at, mut value) = (0, 0);
        while let Some(&sock_filter { code, jt, jf, k }) = program.get(at) {
            let jump = |taken| usize::from(if taken { jt } else { jf });
            match u32::from(code) {
                BPF_RET => return (k == libc::SECCOMP_RET_ALLOW).then_some(Verdict::Allow),
                code if code == BPF_JMP | BPF_JEQ => at += jump(value == k),
                code if code == BPF_JMP | BPF_JGT => at += jump(value > k),
                _ => value = if k == NUMBER { number } else { architecture },
            }
            at += 1;
        }
        assert_eq!(at, program.len());
        Some(Verdict::Examine)
    }

    #[test]
    fn each_number_gets_its_verdict() {
        let mut rng = runxc_fuzz::Input::with_seed(1);
        for count in 0..100 {
            let verdicts = [Verdict::Allow, Verdict::Examine];
            let call = |_| (rng.u32(..500), verdicts[rng.usize(..2)]);
            let calls: BTreeMap<_, _> = (0..count).map(call).collect();
            let program = by_number(&calls).unwrap();
            for number in 0..510 {
                assert_eq!(run(&program, X86_64, number), calls.get(&number).copied());
                assert_eq!(run(&program, X86_64, number | 0x4000_0000), None);
                assert_eq!(run(&program, 3, number), Some(Verdict::Examine));
            }
        }
    }
}
