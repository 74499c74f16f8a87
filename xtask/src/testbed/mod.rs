//! The testbed: an emulated machine whose kernel offers real KVM.
//!
//! It sees this machine's files. xtask runs in it as the agent, which starts the command and
//! relays its stdio.

pub mod agent;
mod bochs;
mod cpus;
mod emulator;
mod events;
mod image;
mod processes;
mod qemu;
mod relay;
mod wire;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
pub use events::Events;
pub use image::prepare;

use self::processes::Running;

const LOG_TAIL_LINES: usize = 40;
/// The timer check and the watchdogs misfire when the emulator waits for a busy CPU.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 maxcpus=1 no_timer_check nowatchdog tsc=reliable cryptomgr.notests";

/// What the variables `RUNXC_TESTBED_*` choose.
pub struct Kind {
    /// On Bochs. Otherwise it is an AMD machine on QEMU.
    pub is_intel: bool,
    pub has_cgroup_v1: bool,
    /// It has a second CPU even while it counts instructions.
    pub counts_on_two_cpus: bool,
    pub kernel_package: Option<PathBuf>,
    /// A size as QEMU writes it, such as `4G`.
    pub memory: Option<String>,
}

pub struct Machine {
    pub kind: Kind,
    /// The directory that `prepare` returned.
    pub kernel: PathBuf,
    /// xtask's cache, which stays visible wherever it lies.
    pub cache: PathBuf,
    pub count_instructions: bool,
    pub events: Option<Events>,
}

impl Kind {
    /// `variables` are NAME=VALUE, and the last of a name counts.
    pub fn chosen_by(variables: &[OsString]) -> Result<Self> {
        let value = |name: &str| {
            let start = format!("RUNXC_TESTBED_{name}=");
            let mut pairs = variables.iter().rev();
            let found = pairs.find_map(|pair| pair.to_str()?.strip_prefix(&start));
            found.filter(|value| !value.is_empty())
        };
        let is_second = |name, [usual, other]: [&str; 2]| match value(name) {
            Some(value) if value != usual && value != other => {
                bail!("RUNXC_TESTBED_{name} is {usual} or {other}, not {value:?}")
            }
            value => Ok(value == Some(other)),
        };
        Ok(Self {
            is_intel: is_second("CPU", ["amd", "intel"])?,
            has_cgroup_v1: is_second("CGROUP", ["v2", "v1"])?,
            counts_on_two_cpus: is_second("COUNTED_CPUS", ["1", "2"])?,
            kernel_package: value("KERNEL_DEB").map(Into::into),
            memory: value("MEMORY").map(Into::into),
        })
    }

    /// Whether it is a machine that this one cannot stand in for.
    pub fn is_special(&self) -> bool {
        self.is_intel || self.has_cgroup_v1 || self.kernel_package.is_some()
    }
}

/// Boots the machine, runs `argv` in it and returns the exit status.
pub fn run(machine: &Machine, argv: &[OsString]) -> Result<u8> {
    let mut running = Running::new()?;
    let port = match machine.kind.is_intel {
        true => bochs::start(machine, &mut running),
        false => qemu::start(machine, &mut running),
    };
    port.and_then(|port| relay::run(port, argv))
        .map_err(|error| {
            let words = last_words(&running.log());
            error.context(format!("the testbed failed. Its last words:\n{words}"))
        })
}

/// The end of a log, after the headline of an oops that is longer than that.
fn last_words(log: &str) -> String {
    let lines: Vec<_> = log.lines().collect();
    let (earlier, tail) = lines.split_at(lines.len().saturating_sub(LOG_TAIL_LINES));
    let headline = earlier.iter().rfind(|line| line.contains("Oops: "));
    Vec::from_iter(headline.into_iter().chain(tail).copied()).join("\n")
}

#[test]
fn a_long_oops_keeps_its_headline() {
    let trace = "trace\n".repeat(LOG_TAIL_LINES);
    let words = last_words(&format!("boot\nOops: int3\nregisters\n{trace}"));
    assert_eq!(words + "\n", format!("Oops: int3\n{trace}"));
}

#[test]
fn a_misspelt_choice_is_named() {
    let kind = |pair: &str| Kind::chosen_by(&[pair.into()]);
    assert!(kind("RUNXC_TESTBED_CPU=intel").unwrap().is_intel);
    assert!(!kind("RUNXC_TESTBED_CPU=").unwrap().is_special());
    let error = kind("RUNXC_TESTBED_CPU=arm").err().unwrap().to_string();
    assert_eq!(error, "RUNXC_TESTBED_CPU is amd or intel, not \"arm\"");
}
