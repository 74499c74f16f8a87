//! System call allowlists, one for each kind of thread.
//!
//! A call that is not listed is not made: the process names it on standard
//! error and exits with status 159.

mod allowlists;
mod program;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::{mem, process, ptr};

use seccompiler::BpfProgram;

use self::allowlists::SPAWNING;
pub use self::allowlists::{COMMON, CONTROL};
pub(crate) use self::allowlists::{FS_IOC_FIEMAP, Kind};
use self::program::Scope;
use crate::error::{During, Error, os_result};

/// Allows a system call. Several rules for one call are alternatives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub call: i64,
    condition: Condition,
}

/// On the low 32 bits of an argument.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Condition {
    Always,
    Masked { argument: u8, mask: u32, value: u64 },
    FirstIsThisProcess,
}

pub const fn allow(call: i64) -> Rule {
    let condition = Condition::Always;
    Rule { call, condition }
}

/// Allows a call when the low 32 bits of an argument, counted from 0, are `value`.
pub const fn allow_if(call: i64, argument: u8, value: u64) -> Rule {
    allow_masked(call, argument, u32::MAX, value)
}

const fn allow_masked(call: i64, argument: u8, mask: u32, value: u64) -> Rule {
    let condition = Condition::Masked {
        argument,
        mask,
        value,
    };
    Rule { call, condition }
}

/// Restricts the calling thread, and those it starts, for good.
pub fn confine(rules: &[Rule]) -> Result<(), Error> {
    Filter::new(rules)?.install()
}

pub(crate) struct Filter(BpfProgram);

impl Filter {
    pub fn new(rules: &[Rule]) -> Result<Self, Error> {
        Self::compile(rules, Scope::All)
    }

    /// Two filters that together are that of `rules`. The first still lets a thread start others,
    /// which inherit it. The second is short, and so costs each of them little.
    pub fn in_two_steps(rules: &[Rule]) -> Result<[Self; 2], Error> {
        let spawning = SPAWNING.iter().map(|&call| allow(call));
        let wider: Vec<_> = rules.iter().copied().chain(spawning).collect();
        Ok([
            Self::new(&wider)?,
            Self::compile(rules, Scope::Only(SPAWNING))?,
        ])
    }

    fn compile(rules: &[Rule], scope: Scope) -> Result<Self, Error> {
        prepare_process().during("handle SIGSYS")?;
        program::compile(rules, scope, process::id())
            .map(Self)
            .map_err(io::Error::other)
            .during("compile a seccomp filter")
    }

    pub fn install(&self) -> Result<(), Error> {
        seccompiler::apply_filter(&self.0)
            .map_err(io::Error::other)
            .during("install a seccomp filter")
    }
}

fn prepare_process() -> io::Result<()> {
    // glibc reads /proc and /sys when it adds or trims an arena beyond the first.
    #[cfg(target_env = "gnu")]
    // SAFETY: sets a tunable of the allocator, which may be done at any time.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    // SAFETY: all zeros is a valid sigaction, and the handler is async-signal-safe.
    os_result(unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = report_violation as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSYS, &action, ptr::null_mut())
    })
    .map(drop)
}

extern "C" fn report_violation(_: i32, info: *const libc::siginfo_t, _: *const libc::c_void) {
    const SI_CODE: usize = 2;
    const SI_SYSCALL: usize = 6;
    const SYS_SECCOMP: i32 = 1;
    // SAFETY: the kernel passes a whole siginfo_t, which has these words.
    let [code, call] = [SI_CODE, SI_SYSCALL].map(|word| unsafe { *info.cast::<i32>().add(word) });
    let mut line = io::Cursor::new([0; 96]);
    // Either fits.
    let _ = match code {
        SYS_SECCOMP => writeln!(
            line,
            "the VM's monitor tried system call {call}, which it may not make"
        ),
        _ => writeln!(line, "the VM's monitor was killed by SIGSYS"),
    };
    // SAFETY: writes the filled part of a live buffer, and leaves at once.
    unsafe {
        libc::write(
            libc::STDERR_FILENO,
            line.get_ref().as_ptr().cast(),
            line.position() as usize,
        );
        libc::_exit(128 + libc::SIGSYS);
    }
}
