//! What a VM is made of. Its files are opened beforehand, with the caller's rights.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use runxc_error::{Context, Error, Result};
use runxc_ipc::channel::Listener;
use runxc_ipc::parcel::{fd, optional_fd};
use runxc_protocol::{READY_PORT, SHARE_TAG};
use runxc_spec::{Settings, VmResources};
use runxc_sys::{fork, privileges, signals};
use runxc_vmm::{Boot, Config, Dax, Machine, Paging, Share, Snapshot, Vm, Vsock, WorkingSet};
use serde::{Deserialize, Serialize};

use crate::{Kernels, initramfs, install, jail, kernels};

#[derive(Serialize, Deserialize)]
pub struct VmSpec {
    #[serde(with = "fd")]
    kvm: File,
    pub resources: VmResources,
    pub source: Source,
    /// Of a template's clones.
    pub working_set: WorkingSet,
    /// The pages that those only read.
    pub read_set: WorkingSet,
    /// Whether those tend to stay small, so that huge pages would be wasted on them.
    pub has_small_clones: bool,
    /// That costs a thread.
    pub takes_disks: bool,
    /// A network interface has a queue pair for each vCPU, and each pair a thread.
    pub is_multi_queue: bool,
    /// The vCPUs' threads answer short requests for files, and so may make more system calls.
    pub has_request_port: bool,
    pub dax: Dax,
    /// If it is to have fewer than usual.
    pub file_threads: Option<usize>,
    #[serde(with = "optional_fd")]
    pub kernel_log: Option<File>,
    /// Without it, only the first holder can reach the monitor.
    #[serde(with = "optional_fd")]
    pub(crate) listener: Option<Listener>,
}

/// Where the contents of the VM come from.
#[derive(Serialize, Deserialize)]
pub enum Source {
    Boot {
        #[serde(with = "fd")]
        kernel: File,
        /// `None` if it is compiled into this program.
        #[serde(with = "optional_fd")]
        guest_init: Option<File>,
        /// An empty file to boot in, which is to become a boot template.
        #[serde(with = "optional_fd")]
        image: Option<File>,
    },
    /// A booted guest that has never seen a container.
    BootTemplate(#[serde(with = "fd")] File),
    /// A file that [`Snapshot::open`] has checked.
    Snapshot(#[serde(with = "fd")] File),
    /// A snapshot that a launcher keeps in memory.
    #[serde(skip)]
    Template(Snapshot),
    /// The batches of a migration.
    Stream,
}

impl Source {
    pub fn boot(resources: &VmResources, settings: &Settings) -> Result<Self> {
        Self::boot_in(None, resources, settings)
    }

    pub fn boot_in(
        image: Option<File>,
        resources: &VmResources,
        settings: &Settings,
    ) -> Result<Self> {
        Ok(Self::Boot {
            kernel: Kernels::new(settings)?
                .find(&resources.boot.kernel)?
                .open()?,
            guest_init: install::open_guest_init()?,
            image,
        })
    }
}

impl VmSpec {
    /// Fails if this host cannot run a VM.
    pub fn new(resources: VmResources, source: Source) -> Result<Self> {
        Ok(Self {
            kvm: match source {
                // This host has run its guest since it booted, so it needs no other check.
                Source::BootTemplate(_) => install::open_kvm()?,
                _ => install::checked_kvm()?,
            },
            resources,
            source,
            working_set: WorkingSet::default(),
            read_set: WorkingSet::default(),
            has_small_clones: true,
            takes_disks: false,
            is_multi_queue: false,
            has_request_port: false,
            dax: Dax::Off,
            file_threads: None,
            kernel_log: None,
            listener: None,
        })
    }

    /// Has every later VM start from this snapshot.
    pub fn clone_from_now_on(&mut self, snapshot: File) -> Result<()> {
        self.source = Source::Template(Snapshot::open(snapshot)?.into_resident()?);
        Ok(runxc_vmm::examine_kvm(&self.kvm)?)
    }

    /// Lets later commands reach the monitor.
    pub fn listen(&mut self, socket: &Path) -> Result<()> {
        self.listener = Some(Listener::bind(socket).context("cannot make the monitor's socket")?);
        Ok(())
    }

    pub(crate) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let source = match &self.source {
            Source::Boot {
                kernel,
                guest_init,
                image,
            } => [Some(kernel), guest_init.as_ref(), image.as_ref()],
            Source::BootTemplate(file) | Source::Snapshot(file) => [Some(file), None, None],
            Source::Template(snapshot) => [Some(snapshot.file()), None, None],
            Source::Stream => [None; 3],
        };
        let files = source
            .into_iter()
            .flatten()
            .chain(&self.kernel_log)
            .chain([&self.kvm]);
        let listener = self.listener.iter().map(AsFd::as_fd);
        files.map(AsFd::as_fd).chain(listener).collect()
    }

    /// Jails the process, and makes a VM that has yet to run. Also returns its snapshot.
    pub(crate) fn build(self, contents: jail::Contents) -> Result<(Vm, Option<Snapshot>)> {
        fork::detach_as(c"runxc:monitor");
        signals::unblock_all();
        privileges::become_root().context("cannot become root of the user namespace")?;
        let (resources, inotify) = (&self.resources, jail::inotify());
        let jailed = jail::enter(&resources.rights, contents);
        let own = jailed.context("cannot jail the monitor as process.user")?;
        let small_pages = self.has_small_clones && matches!(self.source, Source::Template(_));
        let (boot, image, snapshot) = match self.source {
            Source::Boot {
                kernel,
                guest_init,
                image,
            } => {
                let boot = Boot {
                    kernel,
                    initramfs: initramfs::with_init(install::guest_init(guest_init)?),
                    command_line: resources.boot.command_line(),
                    cpu: resources.boot.cpu(),
                };
                (Some(boot), image, None)
            }
            Source::BootTemplate(file) => (None, None, Some(Snapshot::open_image(file)?)),
            Source::Snapshot(file) => (None, None, Some(Snapshot::reopen(file)?)),
            Source::Template(snapshot) => (None, None, Some(snapshot)),
            Source::Stream => (None, None, None),
        };
        let config = Config {
            kvm: self.kvm,
            boot,
            vcpus: resources.largest().vcpus,
            memory: resources.ram,
            paging: Paging {
                small_pages,
                mergeable: resources.mergeable,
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
        };
        let queue_pairs = if self.is_multi_queue { config.vcpus } else { 1 };
        let generation = resources.boot.generation();
        let machine = Machine::create(config, image.as_ref(), generation, self.dax);
        let start = |machine: Machine| {
            let machine = inotify.into_iter().fold(machine, Machine::with_inotify);
            let machine = (self.file_threads.into_iter()).fold(machine, Machine::with_file_threads);
            let machine = machine
                .with_disks(self.takes_disks)
                .with_request_port(self.has_request_port)
                .with_queue_pairs(queue_pairs);
            machine.with_mountinfo(own.mountinfo).start_paused()
        };
        match machine.and_then(start) {
            Ok(vm) => Ok((vm, snapshot)),
            Err(error @ runxc_vmm::Error::Kernel(_)) => {
                let advice = kernels::advice(&resources.boot.kernel);
                Err(Error::Failed(format!("{error}; {advice}")))
            }
            Err(error) => Err(error.into()),
        }
    }
}
