//! A process that outlives `create`, as a shim does, and with which the container ends.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use runxc_monitor::{Client, loss_warning};
use runxc_sys::fork;
use runxc_sys::report::complain;

use super::KILLED;

/// What a supervisor reads when the guest's OOM killer has struck.
pub const OOM_NOTICE: &str = "oom";

/// Takes the container's monitor, its name in the guest, and its ID.
pub fn die_with(
    supervisor: &UnixStream,
    (monitor, guest_name, id): (Arc<Client>, String, String),
) -> io::Result<()> {
    let mut supervisor = supervisor.try_clone()?;
    let watch = move || {
        // An error is an end too.
        let _ = io::copy(&mut supervisor, &mut io::sink());
        // If the container ends meanwhile, so does this process.
        let wait = |time| {
            std::thread::sleep(time);
            false
        };
        if let Err(error) = monitor.kill_container(guest_name, wait) {
            wait(Duration::from_secs(1));
            complain(loss_warning(&id, &error));
        }
        fork::exit(KILLED)
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

pub fn tell_of_oom(mut supervisor: &UnixStream) {
    // If it has gone, the container is about to.
    let _ = supervisor.write_all(format!("{OOM_NOTICE}\n").as_bytes());
}
