//! Starts a helper by executing this program again. Unlike a fork, that works from any thread.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::parcel;

const HELPER_ARG0: &str = "runxc:helper";

/// The helper is a child of the calling thread, and has its stderr. `label` is for `ps`.
pub fn spawn(label: &str, job: &impl Serialize) -> io::Result<Pid> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(HELPER_ARG0).arg(label);
    command.stdin(parcel::pack(job)?).stdout(Stdio::null());
    Ok(Pid::from_child(&command.spawn()?))
}

/// Whether [`spawn`] started this process.
pub fn is_helper() -> bool {
    (std::env::args_os().next()).is_some_and(|name| name == HELPER_ARG0)
}

/// What a helper was started with.
pub fn take_job<J: DeserializeOwned>() -> io::Result<J> {
    parcel::unpack(rustix::stdio::stdin())
}
