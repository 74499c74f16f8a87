//! The process that runs a VM. The guest may take it over, so it is jailed and nobody trusts it.

mod client;
mod initramfs;
pub mod jail;
mod serve;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use runxc_protocol::{READY_PORT, SHARE_TAG};
use runxc_vmm::{Config, Machine, Share, Vm, Vsock};
use serde::{Deserialize, Serialize};

pub use client::{Client, Fate, TIME_LIMIT, call};

use crate::config::Shape;
use crate::error::{Context, Error, Result};
use crate::sys::channel::{Channel, Listener};
use crate::sys::{fork, privileges, signals};
use crate::{Kernels, install, kernels};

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
}

#[derive(Debug, Serialize, Deserialize)]
enum Answer {
    Done,
    Last,
    Slot(u8),
    Failed(String),
    /// The monitor's last words, sent unasked.
    Ended(String),
}

/// All that a monitor is given. It is opened beforehand, with the caller's rights.
pub struct Monitor {
    hardware: Hardware,
    listener: Listener,
    first_holder: Channel,
}

struct Hardware {
    kvm: File,
    kernel: File,
    initramfs: Vec<u8>,
    kernel_log: Option<File>,
    shape: Shape,
}

impl Monitor {
    /// Also returns the connection that holds the VM to begin with.
    pub fn prepare(
        socket: &Path,
        shape: &Shape,
        kernels: &Kernels,
        kernel_log: Option<File>,
    ) -> Result<(Self, Client)> {
        let (first_holder, client) = Channel::pair().context("cannot make a socket")?;
        let monitor = Self {
            hardware: Hardware {
                kvm: install::kvm()?,
                kernel: kernels.find(&shape.boot.kernel)?.open()?,
                initramfs: initramfs::with_init(&install::guest_init()?),
                kernel_log,
                shape: shape.clone(),
            },
            listener: Listener::bind(socket).context("cannot make the monitor's socket")?,
            first_holder,
        };
        Ok((monitor, Client::new(client)?))
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let Hardware {
            kvm,
            kernel,
            kernel_log,
            ..
        } = &self.hardware;
        let files = [kvm, kernel].into_iter().chain(kernel_log);
        let sockets = [self.listener.as_fd(), self.first_holder.as_fd()];
        files.map(File::as_fd).chain(sockets).collect()
    }

    /// The life of a forked process that is the first of its own namespaces.
    pub fn run(self) -> u8 {
        // SAFETY: this process uses nothing but `self` from here on.
        let isolated = unsafe { fork::keep_only(&self.descriptors(), None) };
        let isolated = isolated.context("cannot close inherited descriptors");
        match isolated.and_then(|()| self.hardware.start()) {
            Ok(vm) => serve::serve(&vm, &self.listener, self.first_holder),
            Err(error) => {
                // Stay until asked, so that the caller finds this process and hears the reason.
                let _ = self.first_holder.receive::<Command>();
                let _ = self
                    .first_holder
                    .send(&Answer::Ended(format!("cannot start the VM: {error}")));
                fork::FAILED
            }
        }
    }
}

impl Hardware {
    /// Confines the process, and only then lets the guest run.
    fn start(self) -> Result<Vm> {
        let _ = rustix::thread::set_name(c"runxc:monitor");
        let _ = rustix::process::setsid();
        signals::unblock_all();
        privileges::become_root().context("cannot become root of the user namespace")?;
        let Shape { size, boot, rights } = &self.shape;
        let share = Share {
            tag: SHARE_TAG.to_owned(),
            root: "/".into(),
            proc_self_fd: jail::enter(rights)
                .context("cannot jail the monitor as process.user")?
                .into(),
        };
        let machine = Machine::new(Config {
            kvm: self.kvm,
            kernel: self.kernel,
            initramfs: self.initramfs,
            command_line: boot.command_line(),
            vcpus: size.vcpus,
            memory: size.ram(),
            share: Some(share),
            vsock: Vsock {
                ready_port: Some(READY_PORT),
                ..Vsock::default()
            },
            debug_log: self.kernel_log,
        });
        machine
            .and_then(|machine| machine.start_confined(&serve::system_calls()))
            .map_err(|error| match error {
                runxc_vmm::Error::Kernel(_) => {
                    Error::Failed(format!("{error}; {}", kernels::advice(&boot.kernel)))
                }
                _ => Error::flatten(error),
            })
    }
}
