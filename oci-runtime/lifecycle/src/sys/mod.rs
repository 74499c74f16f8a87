//! Thin, safe layers over Linux.

pub mod beneath;
pub mod channel;
pub mod fork;
pub mod mount;
pub mod privileges;
pub mod process;
pub mod signals;

use std::io;

use crate::error::{Context, Result};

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
