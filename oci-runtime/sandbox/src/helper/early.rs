//! A helper that is forked when the program starts, and so need not execute it again.

use std::io;
use std::os::fd::AsFd;
use std::sync::Mutex;

use runxc_error::{Context, Result};
use runxc_ipc::channel::Channel;
use runxc_ipc::parcel;
use runxc_sys::{fork, lock};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

use super::Job;

static WAITING: Mutex<Option<(Pid, Channel)>> = Mutex::new(None);

/// Makes the next container's start cheaper. The VM's monitor gets a copy of the program's memory as
/// it is now, so call this before reading any secret, and before starting a thread.
pub fn fork_helper() -> Result<()> {
    let (ours, theirs) = Channel::pair().context("cannot make a socket")?;
    let take_job = move || {
        // The logger's file is about to be closed.
        log::set_max_level(log::LevelFilter::Off);
        // SAFETY: this process uses no other descriptor from here on.
        unsafe { fork::keep_only(&[theirs.as_fd()], Some(rustix::stdio::stderr())) }?;
        match theirs.receive_with() {
            Ok(((), Some(job))) => parcel::unpack(job),
            // The caller has ended before it needed a helper.
            _ => fork::exit(0),
        }
    };
    let forked = fork::fork(UnshareFlags::empty(), || super::serve(take_job));
    *lock(&WAITING) = Some((forked.context("cannot start a helper process")?, ours));
    Ok(())
}

/// `None` if no helper waits.
pub fn give(job: &Job) -> Option<io::Result<Pid>> {
    let (pid, channel) = lock(&WAITING).take()?;
    let sent = parcel::pack(job).and_then(|job| channel.send_with(&(), Some(job.as_fd())));
    Some(sent.map(|()| pid))
}
