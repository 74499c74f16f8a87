//! Compiles the seccomp profile of config.json into a filter for the guest.

use std::fs::File;
use std::io::{self, Read, Seek};

use libseccomp::error::SeccompError;
use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg, LinuxSeccompFilterFlag,
    LinuxSeccompOperator as Operator, LinuxSyscall,
};
use runxc_protocol::Seccomp;
use rustix::fs::{MemfdFlags, memfd_create};

const INSTRUCTION_LEN: usize = size_of::<libc::sock_filter>();
const MAX_INSTRUCTIONS: usize = libc::BPF_MAXINSNS as usize;
const MAX_ARGUMENTS: usize = 6;
/// libseccomp's level that looks a system call up in a binary tree.
const BINARY_TREE: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("linux.seccomp: SCMP_ACT_NOTIFY cannot work, as no descriptor can leave the VM")]
    Notify,
    #[error("linux.seccomp: {0} is no error number")]
    ErrorNumber(u32),
    #[error("linux.seccomp: the rule for {0} tests an argument beyond the sixth")]
    Argument(String),
    #[error("linux.seccomp: cannot add the rule for {0}")]
    Rule(String, #[source] SeccompError),
    #[error("linux.seccomp: the filter has {0} instructions, and Linux takes {MAX_INSTRUCTIONS}")]
    TooLong(usize),
    #[error("linux.seccomp: cannot compile the profile")]
    Library(#[from] SeccompError),
    #[error("linux.seccomp: cannot read the compiled filter")]
    Io(#[from] io::Error),
}

/// As in runc, names that libseccomp does not know are skipped, and calls newer than any that the
/// profile names fail with `ENOSYS`, so that libc falls back to older ones.
pub fn compile(profile: &LinuxSeccomp) -> Result<Seccomp, Error> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let mut filter = ScmpFilterContext::new(default)?;
    // Older libraries lack this, and make a slower filter.
    let _ = filter.set_ctl_optimize(BINARY_TREE);
    for architecture in profile.architectures().iter().flatten() {
        // The guest kernel runs no other.
        if *architecture == Arch::ScmpArchX86 {
            filter.add_arch(ScmpArch::X86)?;
        }
    }
    let rules = profile.syscalls().as_deref().unwrap_or_default();
    for rule in rules {
        add_rule(&mut filter, rule, default)?;
    }
    let mut program = match default {
        ScmpAction::Allow | ScmpAction::Log | ScmpAction::Trace(_) => Vec::new(),
        _ => newest_call(rules).map(refuse_newer).unwrap_or_default(),
    };
    let mut file =
        File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    filter.export_bpf(&file)?;
    file.rewind()?;
    file.read_to_end(&mut program)?;
    if program.len() / INSTRUCTION_LEN > MAX_INSTRUCTIONS {
        return Err(Error::TooLong(program.len() / INSTRUCTION_LEN));
    }
    let flags = profile.flags().iter().flatten().map(|flag| match flag {
        LinuxSeccompFilterFlag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
        LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
        // The process has one thread, and no listener.
        _ => 0,
    });
    Ok(Seccomp {
        program: program.into(),
        flags: flags.fold(0, |all, flag| all | flag as u32),
    })
}

fn action(action: Action, number: Option<u32>) -> Result<ScmpAction, Error> {
    let number = number.unwrap_or(libc::EPERM as u32);
    let number = || u16::try_from(number).map_err(|_| Error::ErrorNumber(number));
    Ok(match action {
        Action::ScmpActKill | Action::ScmpActKillThread => ScmpAction::KillThread,
        Action::ScmpActKillProcess => ScmpAction::KillProcess,
        Action::ScmpActTrap => ScmpAction::Trap,
        Action::ScmpActErrno => ScmpAction::Errno(number()?.into()),
        Action::ScmpActTrace => ScmpAction::Trace(number()?),
        Action::ScmpActLog => ScmpAction::Log,
        Action::ScmpActAllow => ScmpAction::Allow,
        Action::ScmpActNotify => return Err(Error::Notify),
    })
}

fn add_rule(
    filter: &mut ScmpFilterContext,
    rule: &LinuxSyscall,
    default: ScmpAction,
) -> Result<(), Error> {
    let action = action(rule.action(), rule.errno_ret())?;
    let args = rule.args().as_deref().unwrap_or_default();
    if args.iter().any(|arg| arg.index() >= MAX_ARGUMENTS) {
        return Err(Error::Argument(rule.names().join(", ")));
    }
    if action == default {
        return Ok(());
    }
    let tests: Vec<_> = args.iter().map(comparison).collect();
    // Tests must all hold, unless two are of one argument: then each is a rule of its own.
    let count = |index| args.iter().filter(|arg| arg.index() == index).count();
    let alternatives = match (0..MAX_ARGUMENTS).any(|index| count(index) > 1) {
        true => tests.chunks(1).collect(),
        false => vec![&tests[..]],
    };
    for name in rule.names() {
        let Ok(call) = ScmpSyscall::from_name(name) else {
            continue;
        };
        for tests in &alternatives {
            let added = filter.add_rule_conditional(action, call, tests);
            added.map_err(|error| Error::Rule(name.clone(), error))?;
        }
    }
    Ok(())
}

fn comparison(arg: &LinuxSeccompArg) -> ScmpArgCompare {
    let (operator, value) = match arg.op() {
        Operator::ScmpCmpNe => (ScmpCompareOp::NotEqual, arg.value()),
        Operator::ScmpCmpLt => (ScmpCompareOp::Less, arg.value()),
        Operator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, arg.value()),
        Operator::ScmpCmpEq => (ScmpCompareOp::Equal, arg.value()),
        Operator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, arg.value()),
        Operator::ScmpCmpGt => (ScmpCompareOp::Greater, arg.value()),
        Operator::ScmpCmpMaskedEq => {
            let expected = arg.value_two().unwrap_or(0);
            (ScmpCompareOp::MaskedEqual(arg.value()), expected)
        }
    };
    ScmpArgCompare::new(arg.index() as u32, operator, value)
}

fn newest_call(rules: &[LinuxSyscall]) -> Option<u32> {
    let names = rules.iter().flat_map(|rule| rule.names());
    let calls = names.filter_map(|name| ScmpSyscall::from_name(name).ok());
    // Calls of other architectures have negative numbers.
    calls
        .filter_map(|call| i32::from(call).try_into().ok())
        .max()
}

/// Instructions that go before the filter. New calls have one number on x86 and x86-64, but old
/// ones differ, so this acts on x86 only for a profile that reaches the common numbers.
fn refuse_newer(newest: u32) -> Vec<u8> {
    const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
    const FIRST_COMMON_NUMBER: u32 = 424;
    const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    let unless_native = if newest < FIRST_COMMON_NUMBER { 3 } else { 0 };
    let program = [
        (
            LOAD,
            0,
            std::mem::offset_of!(libc::seccomp_data, arch) as u32,
        ),
        (
            libc::BPF_JMP | libc::BPF_JEQ,
            unless_native,
            AUDIT_ARCH_X86_64,
        ),
        (LOAD, 0, std::mem::offset_of!(libc::seccomp_data, nr) as u32),
        (libc::BPF_JMP | libc::BPF_JGT, 1, newest),
        (
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
        ),
    ];
    let encode = |(code, skip_if_false, value): (u32, u8, u32)| {
        [[code as u8, 0, 0, skip_if_false], value.to_le_bytes()]
    };
    program.into_iter().flat_map(encode).flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn compiled(profile: Value) -> Result<Seccomp, Error> {
        compile(&serde_json::from_value(profile).unwrap())
    }

    /// Loads the filter on a thread of its own, and returns each call's error number, or 0.
    fn errors(filter: Seccomp, calls: Vec<(i64, i64)>) -> Vec<i32> {
        let run = move || {
            let program = libc::sock_fprog {
                len: (filter.program.len() / INSTRUCTION_LEN) as u16,
                filter: filter.program.as_ptr().cast_mut().cast(),
            };
            rustix::thread::set_no_new_privs(true).unwrap();
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            // SAFETY: `program` describes a live array.
            let loaded = unsafe { libc::syscall(libc::SYS_seccomp, mode, 0, &raw const program) };
            assert_eq!(loaded, 0);
            // SAFETY: the tests make only calls that take no pointer.
            let call = |(number, arg): (i64, i64)| match unsafe { libc::syscall(number, arg, 0) } {
                -1 => io::Error::last_os_error().raw_os_error().unwrap(),
                _ => 0,
            };
            calls.into_iter().map(call).collect()
        };
        std::thread::spawn(run).join().unwrap()
    }

    #[test]
    fn rules_and_their_arguments_take_effect() {
        let equals = |value| json!({"index": 0, "value": value, "op": "SCMP_CMP_EQ"});
        let filter = compiled(json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["getppid", "not_a_call"], "action": "SCMP_ACT_ERRNO"},
            {"names": ["getuid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 77,
             "args": [equals(1), equals(2)]},
            {"names": ["getpid"], "action": "SCMP_ACT_ALLOW"},
        ]}));
        let uid = libc::SYS_getuid;
        let calls = vec![(libc::SYS_getppid, 0), (uid, 1), (uid, 2), (uid, 3)];
        assert_eq!(errors(filter.unwrap(), calls), [libc::EPERM, 77, 77, 0]);
    }

    #[test]
    fn calls_newer_than_the_profile_do_not_exist() {
        let for_the_thread =
            "brk exit futex madvise mmap mprotect munmap rt_sigprocmask sigaltstack";
        let names: Vec<_> = for_the_thread.split(' ').collect();
        let filter = compiled(json!({"defaultAction": "SCMP_ACT_ERRNO",
            "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}]}));
        let calls = vec![(libc::SYS_getppid, 0), (libc::SYS_pidfd_open, 0)];
        assert_eq!(errors(filter.unwrap(), calls), [libc::EPERM, libc::ENOSYS]);
    }

    #[test]
    fn what_cannot_work_is_refused() {
        let with = |rule| compiled(json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}));
        let notify = with(json!({"names": ["read"], "action": "SCMP_ACT_NOTIFY"}));
        assert!(matches!(notify, Err(Error::Notify)));
        let seventh = with(json!({"names": ["read"], "action": "SCMP_ACT_ERRNO",
            "args": [{"index": 6, "value": 0, "op": "SCMP_CMP_EQ"}]}));
        assert!(matches!(seventh, Err(Error::Argument(_))));
    }
}
