//! The process that runs a VM. The guest may take it over, so it is jailed and nobody trusts it.

mod client;
mod client_files;
mod client_transfer;
mod hardware;
mod initramfs;
pub mod jail;
mod last_words;
mod serve;
mod transfer;
mod tray;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::client::{Client, Fate, TIME_LIMIT, call};
pub use self::client_files::{Patience, loss_warning};
pub use self::hardware::{Guest, Hardware};
pub use self::last_words::LastWords;
use self::transfer::{Step, Transfers};
pub use self::tray::Tray;
use crate::config::Shape;
use crate::error::{Context, Error, Result};
use crate::install;
use crate::report::{self, Role};
use crate::sys::channel::{Channel, Listener};
use crate::sys::fork;

#[derive(Debug, Serialize, Deserialize)]
enum Command {
    /// Keeps the VM running for as long as this connection is open. The answer carries the monitor's
    /// stderr, as does that to `Load`.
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
    /// Ends a VM that lives on elsewhere. An older monitor only closes the connection.
    Retire,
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
    /// Sent unasked, after `Retire`.
    Retired,
}

impl crate::sys::caller::Answer for Answer {
    fn is_final(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Retired)
    }
}

/// All that a monitor is given.
pub struct Monitor<'a> {
    hardware: Hardware<'a>,
    listener: Option<Listener>,
    first_holder: Channel,
    last_words: LastWords,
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
        let last_words = LastWords::new().context("cannot make a buffer")?;
        let client = Client::new(client)?.knowing(&last_words)?;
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
            last_words,
        };
        Ok((monitor, client))
    }

    /// A monitor that nobody else can reach.
    pub fn held_by(first_holder: Channel, hardware: Hardware<'a>, last_words: LastWords) -> Self {
        Self {
            hardware,
            listener: None,
            first_holder,
            last_words,
        }
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut all = self.hardware.descriptors();
        all.extend(self.listener.iter().map(Listener::as_fd));
        all.extend([self.first_holder.as_fd(), self.last_words.as_fd()]);
        all
    }

    /// The life of a forked process that is the first of its own namespaces.
    pub fn run(self) -> u8 {
        report::crashes_of("the VM's monitor", Role::Other);
        let stderr = Some(self.last_words.as_fd());
        // SAFETY: this process uses nothing but `self` from here on.
        let isolated = unsafe { fork::keep_only(&self.descriptors(), stderr) };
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
        // If either fails, nobody is left to tell.
        let _ = holder.receive::<Command>();
        let _ = holder.send(&Answer::Ended(format!("cannot start the VM: {error}")));
        fork::FAILED
    }
}
