//! Thin, safe layers over Linux.

pub mod beneath;
pub mod caller;
pub mod channel;
pub mod fork;
pub mod mount;
pub mod privileges;
pub mod process;
pub mod signals;

use std::fs::File;
use std::io;
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::error::{Context, Result};

/// How long a server waits after an error such as a lack of descriptors, which lasts a while.
pub const BACK_OFF: Duration = Duration::from_millis(100);

/// Turns the result of a libc call that sets errno into a `Result`.
pub fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut bytes, flags).context("cannot get random bytes")?;
    Ok(bytes)
}

/// Memory to share with a monitor, which cannot make it grow.
pub fn sealed_memory(name: &str, size: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(size as u64)?;
    fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}
