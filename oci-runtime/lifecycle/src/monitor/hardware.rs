//! What a VM is made of. It is opened beforehand, with the caller's rights.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use runxc_protocol::{READY_PORT, SHARE_TAG};
use runxc_vmm::{Boot, Config, Machine, Paging, Share, Snapshot, Vm, Vsock};

use super::{initramfs, jail};
use crate::config::Shape;
use crate::error::{Context, Error, Result};
use crate::sys::{fork, privileges, signals};
use crate::{Kernels, install, kernels};

pub struct Hardware<'a> {
    pub kvm: File,
    pub guest: Guest<'a>,
    pub kernel_log: Option<File>,
    pub shape: Shape,
    pub small_pages: bool,
    /// A container's files, by their name in the jail, where no stand-in will bring them.
    pub tree: Option<(&'a str, OwnedFd)>,
}

/// Where the contents of the VM come from.
pub enum Guest<'a> {
    Kernel(Boot),
    Snapshot(&'a Snapshot),
    Batches,
}

impl Guest<'_> {
    pub fn kernel(shape: &Shape, kernels: &Kernels) -> Result<Self> {
        Ok(Self::Kernel(Boot {
            kernel: kernels.find(&shape.boot.kernel)?.open()?,
            initramfs: initramfs::with_init(install::guest_init()?),
            command_line: shape.boot.command_line(),
            cpu: shape.boot.cpu(),
        }))
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Kernel(boot) => boot.files().map(File::as_fd).collect(),
            Self::Snapshot(snapshot) => vec![snapshot.file().as_fd()],
            Self::Batches => Vec::new(),
        }
    }
}

impl Hardware<'_> {
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut all = vec![self.kvm.as_fd()];
        all.extend(self.guest.descriptors());
        all.extend(self.kernel_log.iter().map(File::as_fd));
        all.extend(self.tree.iter().map(|(_, tree)| tree.as_fd()));
        all
    }

    /// Jails the process, and makes a VM that has yet to run.
    pub(super) fn assemble(self) -> Result<Vm> {
        fork::detach_as(c"runxc:monitor");
        signals::unblock_all();
        privileges::become_root().context("cannot become root of the user namespace")?;
        let shape = &self.shape;
        let jailed = jail::enter(&shape.rights, self.tree);
        let own = jailed.context("cannot jail the monitor as process.user")?;
        let machine = Machine::new(Config {
            kvm: self.kvm,
            boot: match self.guest {
                Guest::Kernel(boot) => Some(boot),
                Guest::Snapshot(_) | Guest::Batches => None,
            },
            vcpus: shape.largest().vcpus,
            memory: shape.ram,
            paging: Paging {
                small_pages: self.small_pages,
                mergeable: shape.mergeable,
            },
            page_map: own.page_map,
            share: Some(Share {
                tag: SHARE_TAG.to_owned(),
                root: "/".into(),
                proc_self_fd: own.descriptors.into(),
            }),
            vsock: Vsock {
                ready_port: Some(READY_PORT),
                ..Vsock::default()
            },
            debug_log: self.kernel_log,
        });
        machine
            .and_then(|machine| machine.with_mountinfo(own.mountinfo).start_paused())
            .map_err(|error| match error {
                runxc_vmm::Error::Kernel(_) => {
                    Error::Failed(format!("{error}; {}", kernels::advice(&shape.boot.kernel)))
                }
                _ => error.into(),
            })
    }
}
