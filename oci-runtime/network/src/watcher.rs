//! Runs a mirror in the background.

use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::{Doing, Error, Mirror, Options, Vm};

/// An engine makes several changes in a row, and a guest can cause some through ARP.
const SETTLE: Duration = Duration::from_millis(10);

/// Follows the namespace until it is dropped.
pub struct Watcher {
    mirror: Arc<Mutex<Mirror>>,
    vm: Arc<dyn Vm>,
    _stop: PipeWriter,
}

impl Watcher {
    /// `on_error` hears of a failure once, however often it repeats.
    pub fn spawn(
        mirror: Mirror,
        vm: Arc<dyn Vm>,
        mut on_error: impl FnMut(Error) + Send + 'static,
    ) -> Result<Self, Error> {
        const ACTION: &str = "watch the network namespace";
        let changes = mirror.as_fd().try_clone_to_owned().doing(ACTION)?;
        let (stopped, _stop) = io::pipe().doing(ACTION)?;
        let mirror = Arc::new(Mutex::new(mirror));
        let (shared, shared_vm) = (Arc::downgrade(&mirror), vm.clone());
        let follow = move || {
            let mut reported = None;
            let mut fds = [changes.as_fd(), stopped.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            loop {
                let polled = retry_on_intr(|| poll(&mut fds, None));
                thread::sleep(polled.map_or(runxc_sys::BACK_OFF, |_| SETTLE));
                let Some(mirror) = shared.upgrade() else {
                    return;
                };
                let error = sync(&mirror, &shared_vm).err();
                let previous =
                    std::mem::replace(&mut reported, error.as_ref().map(Error::to_string));
                if let Some(error) = error.filter(|_| previous != reported) {
                    on_error(error);
                }
            }
        };
        thread::Builder::new()
            .name("network".into())
            .spawn(follow)
            .doing(ACTION)?;
        Ok(Self { mirror, vm, _stop })
    }

    /// Takes effect at the next [`sync`](Self::sync).
    pub fn change(&self, change: impl FnOnce(&mut Options)) {
        change(
            &mut self
                .mirror
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .options,
        );
    }

    /// Returns once the guest has every change made so far.
    pub fn sync(&self) -> Result<(), Error> {
        sync(&self.mirror, &self.vm)
    }
}

fn sync(mirror: &Mutex<Mirror>, vm: &Arc<dyn Vm>) -> Result<(), Error> {
    mirror
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .sync(vm)
}
