//! The process that runs a VM. The guest may take it over, so it is jailed and nobody trusts it.

mod client;
mod client_transfer;
mod hardware;
mod initramfs;
pub mod jail;
mod serve;
mod transfer;
mod tray;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::client::{Client, Fate, TIME_LIMIT, call};
pub use self::hardware::{Guest, Hardware};
use self::transfer::{Step, Transfers};
pub use self::tray::Tray;
use crate::config::Shape;
use crate::error::{Context, Error, Result};
use crate::install;
use crate::sys::channel::{Channel, Listener};
use crate::sys::fork;

#[derive(Debug, Serialize, Deserialize)]
enum Command {
    /// Keeps the VM running for as long as this connection is open.
    Hold,
    /// Ends a hold. The answer is `Last` if the VM ends with it.
    Release,
    /// The answer carries a connection to guest-init.
    Connect,
    /// Carries a tap.
    Plug {
        mac: [u8; 6],
    },
    Unplug {
        slot: u8,
    },
    /// Keeps the vCPUs out of the guest for a moment.
    Stall(Duration),
    Transfer(Step),
}

#[derive(Debug, Serialize, Deserialize)]
enum Answer {
    Done,
    Last,
    Slot(u8),
    Batch {
        len: usize,
        left: u64,
        is_complete: bool,
    },
    Pending(u64),
    Failed(String),
    /// The monitor's last words, sent unasked.
    Ended(String),
}

/// All that a monitor is given.
pub struct Monitor<'a> {
    hardware: Hardware<'a>,
    listener: Option<Listener>,
    first_holder: Channel,
}

impl<'a> Monitor<'a> {
    /// Also returns the connection that holds the VM to begin with.
    pub fn prepare(
        socket: &Path,
        shape: &Shape,
        guest: Guest<'a>,
        kernel_log: Option<File>,
    ) -> Result<(Self, Client)> {
        let (first_holder, client) = Channel::pair().context("cannot make a socket")?;
        let monitor = Self {
            hardware: Hardware {
                kvm: install::kvm()?,
                guest,
                kernel_log,
                shape: shape.clone(),
                small_pages: false,
                tree: None,
            },
            listener: Some(Listener::bind(socket).context("cannot make the monitor's socket")?),
            first_holder,
        };
        Ok((monitor, Client::new(client)?))
    }

    /// A monitor that nobody else can reach.
    pub fn held_by(first_holder: Channel, hardware: Hardware<'a>) -> Self {
        Self {
            hardware,
            listener: None,
            first_holder,
        }
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut all = self.hardware.descriptors();
        all.extend(self.listener.iter().map(Listener::as_fd));
        all.push(self.first_holder.as_fd());
        all
    }

    /// The life of a forked process that is the first of its own namespaces.
    pub fn run(self) -> u8 {
        // SAFETY: this process uses nothing but `self` from here on.
        let isolated = unsafe { fork::keep_only(&self.descriptors(), None) };
        let isolated = isolated.context("cannot close inherited descriptors");
        let (boots, snapshot) = match self.hardware.guest {
            Guest::Kernel(_) => (true, None),
            Guest::Snapshot(snapshot) => (false, Some(snapshot)),
            Guest::Batches => (false, None),
        };
        let vm = match isolated.and_then(|()| self.hardware.assemble()) {
            Ok(vm) => vm,
            Err(error) => return Self::fail(&self.first_holder, &error),
        };
        let mut transfers = Transfers::blank(&vm, snapshot);
        if boots && let Err(error) = transfers.run_guest() {
            return Self::fail(&self.first_holder, &error);
        }
        serve::serve(&vm, transfers, self.listener.as_ref(), self.first_holder)
    }

    /// Stays until asked, so that the caller finds this process and hears the reason.
    pub fn fail(holder: &Channel, error: &Error) -> u8 {
        let _ = holder.receive::<Command>();
        let _ = holder.send(&Answer::Ended(format!("cannot start the VM: {error}")));
        fork::FAILED
    }
}
