//! Thin, safe layers over Linux.

pub mod beneath;
pub mod channel;
pub mod fork;
pub mod mount;
pub mod privileges;
pub mod process;
pub mod signals;

use std::io;

/// Turns the result of a libc call that sets errno into a `Result`.
fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
