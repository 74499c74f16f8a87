//! A process that outlives `create`, as a shim does, and with which the container ends.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use super::KILLED;
use crate::sys::fork;

/// What a supervisor reads when the guest's OOM killer has struck.
pub const OOM_NOTICE: &str = "oom";

pub fn die_with(supervisor: &UnixStream) -> io::Result<()> {
    let mut supervisor = supervisor.try_clone()?;
    let watch = move || {
        let _ = io::copy(&mut supervisor, &mut io::sink());
        fork::exit(KILLED)
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

pub fn tell_of_oom(mut supervisor: &UnixStream) {
    let _ = supervisor.write_all(format!("{OOM_NOTICE}\n").as_bytes());
}
