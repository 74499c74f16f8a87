//! Turns an allowlist into a short BPF program.
//!
//! On installing a filter, the kernel compiles it and runs it for every call's number, once for
//! each thread. seccompiler's own programs are longer, and a clone's start would show it.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{BackendError, BpfProgram, sock_filter};

use super::{Condition, Rule};

const X86_64: u32 = 0xc000_003e;
// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;
/// How many calls one comparison skips.
const GROUP: usize = 8;

/// Every jump goes forward, so the program is written from its end.
struct Backwards(Vec<sock_filter>);

/// An instruction, by its distance from the end.
#[derive(Clone, Copy)]
struct Label(usize);

/// The calls that a filter judges. It lets the others pass.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    All,
    Only(&'a [i64]),
}

/// A call in scope that no rule allows traps. One of another architecture kills the process.
pub fn compile(rules: &[Rule], scope: Scope, pid: u32) -> Result<BpfProgram, BackendError> {
    let mut numbers = match scope {
        Scope::All => rules.iter().map(|rule| rule.call).collect(),
        Scope::Only(calls) => calls.to_vec(),
    };
    numbers.sort_unstable();
    numbers.dedup();
    let mut rules = rules.to_vec();
    rules.sort_by_key(|rule| rule.call);
    let mut program = Backwards(Vec::with_capacity(2 * rules.len()));
    let kill = program.add(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS);
    let allow = program.add(BPF_RET, libc::SECCOMP_RET_ALLOW);
    let trap = program.add(BPF_RET, libc::SECCOMP_RET_TRAP);
    let examine = |number: i64| {
        let rest = &rules[rules.partition_point(|rule| rule.call < number)..];
        let own = &rest[..rest.partition_point(|rule| rule.call == number)];
        Ok((number as u32, program.examine(own, pid, allow, trap)?))
    };
    let calls: Vec<_> = numbers.into_iter().map(examine).collect::<Result<_, _>>()?;

    let unlisted = match scope {
        Scope::All => trap,
        Scope::Only(_) => allow,
    };
    let mut higher = unlisted;
    for group in calls.chunks(GROUP).rev() {
        let mut next = unlisted;
        for &(number, start) in group.iter().rev() {
            next = program.jump(BPF_JEQ, number, start, next)?;
        }
        higher = program.jump(BPF_JGT, group[group.len() - 1].0, higher, next)?;
    }
    let native = program.load(NUMBER);
    program.jump(BPF_JEQ, X86_64, native, kill)?;
    program.load(ARCHITECTURE);
    Ok(program.0.into_iter().rev().collect())
}

impl Backwards {
    fn add(&mut self, code: u32, k: u32) -> Label {
        let (code, jt, jf) = (code as u16, 0, 0);
        self.0.push(sock_filter { code, jt, jf, k });
        Label(self.0.len())
    }

    fn load(&mut self, offset: u32) -> Label {
        self.add(BPF_LD | BPF_W | BPF_ABS, offset)
    }

    fn jump(&mut self, test: u32, k: u32, yes: Label, no: Label) -> Result<Label, BackendError> {
        let len = self.0.len();
        let to = |Label(at)| u8::try_from(len - at).map_err(|_| BackendError::FilterTooLarge(len));
        let (code, jt, jf) = ((BPF_JMP | test) as u16, to(yes)?, to(no)?);
        self.0.push(sock_filter { code, jt, jf, k });
        Ok(Label(self.0.len()))
    }

    /// Goes to `allow` if one of the rules holds.
    fn examine(
        &mut self,
        rules: &[Rule],
        pid: u32,
        allow: Label,
        mut next: Label,
    ) -> Result<Label, BackendError> {
        let comparison = |rule: &Rule| match rule.condition {
            Condition::Always => None,
            Condition::Masked {
                argument,
                mask,
                value,
            } => Some((argument, mask, value as u32)),
            Condition::FirstIsThisProcess => Some((0, u32::MAX, pid)),
        };
        let Some(all) = rules.iter().map(comparison).collect::<Option<Vec<_>>>() else {
            return Ok(allow);
        };
        for alike in all.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            for &(_, _, value) in alike {
                next = self.jump(BPF_JEQ, value, allow, next)?;
            }
            let (argument, mask, _) = alike[0];
            if mask != u32::MAX {
                self.add(BPF_ALU | BPF_AND, mask);
            }
            next = self.load(ARGUMENTS + 8 * u32::from(argument));
        }
        Ok(next)
    }
}

#[cfg(test)]
mod tests {
    use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP};

    use super::*;

    const PID: u32 = 3;

    fn run(program: &BpfProgram, architecture: u32, number: u32, arguments: [u32; 6]) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let jump = |taken| usize::from(if taken { jt } else { jf });
            match (u32::from(code), k) {
                (BPF_RET, _) => return k,
                (code, _) if code == BPF_JMP | BPF_JEQ => at += jump(value == k),
                (code, _) if code == BPF_JMP | BPF_JGT => at += jump(value > k),
                (code, _) if code == BPF_ALU | BPF_AND => value &= k,
                (_, NUMBER) => value = number,
                (_, ARCHITECTURE) => value = architecture,
                _ => value = arguments[(k - ARGUMENTS) as usize / 8],
            }
            at += 1;
        }
    }

    fn allows(rule: &Rule, number: u32, arguments: [u32; 6]) -> bool {
        let holds = match rule.condition {
            Condition::Always => true,
            Condition::Masked {
                argument,
                mask,
                value,
            } => arguments[usize::from(argument)] & mask == value as u32,
            Condition::FirstIsThisProcess => arguments[0] == PID,
        };
        rule.call as u32 == number && holds
    }

    #[test]
    fn a_call_is_allowed_if_a_rule_says_so() {
        let mut rng = runxc_fuzz::Input::with_seed(1);
        for count in 0..60 {
            let rule = |_| Rule {
                call: rng.i64(0..50),
                condition: match rng.u8(..6) {
                    0 => Condition::Always,
                    1 => Condition::FirstIsThisProcess,
                    _ => Condition::Masked {
                        argument: [0, 1, 5][rng.usize(..3)],
                        mask: [u32::MAX, 1, 6][rng.usize(..3)],
                        value: rng.u64(..4),
                    },
                },
            };
            let rules: Vec<_> = (0..count).map(rule).collect();
            let program = compile(&rules, Scope::All, PID).unwrap();
            let few = [rng.i64(0..50), rng.i64(0..50)];
            let partial = compile(&rules, Scope::Only(&few), PID).unwrap();
            for number in (0..52).cycle().take(1000) {
                let arguments = std::array::from_fn(|_| rng.u32(..8));
                let expected = match rules.iter().any(|rule| allows(rule, number, arguments)) {
                    true => SECCOMP_RET_ALLOW,
                    false => SECCOMP_RET_TRAP,
                };
                let verdict = |architecture, number| run(&program, architecture, number, arguments);
                assert_eq!(verdict(X86_64, number), expected);
                assert_eq!(verdict(X86_64, number | 0x4000_0000), SECCOMP_RET_TRAP);
                assert_eq!(verdict(3, number), SECCOMP_RET_KILL_PROCESS);
                let is_judged = few.contains(&number.into());
                let expected = if is_judged {
                    expected
                } else {
                    SECCOMP_RET_ALLOW
                };
                assert_eq!(run(&partial, X86_64, number, arguments), expected);
            }
        }
    }

    #[test]
    fn a_list_that_no_jump_can_span_is_refused() {
        let rules: Vec<_> = (0..300).map(crate::seccomp::allow).collect();
        assert!(compile(&rules, Scope::All, PID).is_err());
    }
}
