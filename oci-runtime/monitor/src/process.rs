//! A monitor's life, from its fork to its exit.

use std::os::fd::AsFd;

use runxc_error::{Context, Error};
use runxc_ipc::channel::Channel;
use runxc_ipc::messages::monitor::{Answer, Command};
use runxc_sys::fork;
use runxc_sys::report::{self, Role};

use crate::jail::Contents;
use crate::server::{self, Hints, Transfers};
use crate::{LastWords, Source, VmSpec};

/// All that a monitor is given.
pub struct Monitor<'a> {
    pub spec: VmSpec,
    /// The VM ends when this and all later holds have closed.
    pub first_holder: Channel,
    pub last_words: &'a LastWords,
    /// A container's files, where no proxy will bring them.
    pub jail: Contents<'a>,
}

impl Monitor<'_> {
    /// The calling process must be a new fork, and the first of its PID namespace.
    pub fn run(mut self) -> u8 {
        report::crashes_of("the VM's monitor", Role::Other);
        let mut keep = self.spec.descriptors();
        keep.push(self.first_holder.as_fd());
        keep.extend(self.jail.descriptor());
        // SAFETY: this process uses nothing but those from here on, and does not return to an owner
        // of any other.
        let isolated = unsafe { fork::keep_only(&keep, Some(self.last_words.as_fd())) };
        let isolated = isolated.context("cannot close inherited descriptors");

        let listener = self.spec.listener.take();
        let hints = Hints {
            written: std::mem::take(&mut self.spec.working_set),
            read: std::mem::take(&mut self.spec.read_set),
        };
        let runs_at_once = matches!(
            self.spec.source,
            Source::Boot { .. } | Source::BootTemplate(_)
        );
        let (vm, snapshot) = match isolated.and_then(|()| self.spec.build(self.jail)) {
            Ok(built) => built,
            Err(error) => return Self::fail(&self.first_holder, &error),
        };
        let mut transfers = Transfers::blank(&vm, snapshot.zip(Some(hints)));
        if runs_at_once && let Err(error) = transfers.load().and_then(|()| transfers.run_guest()) {
            return Self::fail(&self.first_holder, &error);
        }
        server::serve(&vm, transfers, listener.as_ref(), self.first_holder)
    }

    /// Stays until asked, so that the caller finds this process and hears the reason.
    pub fn fail(holder: &Channel, error: &Error) -> u8 {
        // If either fails, nobody is left to tell.
        let _ = holder.receive::<Command>();
        let _ = holder.send(&Answer::Ended(format!("cannot start the VM: {error}")));
        fork::FAILED
    }
}
