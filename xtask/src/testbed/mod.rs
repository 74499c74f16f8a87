//! The testbed: an emulated AMD machine whose kernel offers real KVM.
//!
//! It sees this machine's files through virtio-fs. xtask runs in it as the agent, which starts
//! the command and relays its stdio over a virtio serial port.

pub mod agent;
mod cpus;
mod emulator;
mod image;
mod qemu;
mod relay;
mod wire;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
pub use image::prepare;

const LOG_TAIL_LINES: usize = 40;

pub struct Machine {
    /// The directory that `prepare` returned.
    pub kernel: PathBuf,
    /// xtask's cache, which stays visible wherever it lies.
    pub cache: PathBuf,
    pub count_instructions: bool,
    /// A size as QEMU writes it, such as `4G`.
    pub memory: String,
}

/// Boots the machine, runs `argv` in it and returns the exit status.
pub fn run(machine: &Machine, argv: &[OsString]) -> Result<u8> {
    let (mut running, port) = qemu::start(machine)?;
    relay::run(port, argv).map_err(|error| {
        let log = running.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
        error.context(format!("the testbed failed. Its last words:\n{tail}"))
    })
}
