//! What a VM is made of.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use crate::{CpuModel, Paging};

pub const MAX_VCPUS: u8 = 64;

/// In bytes.
pub const MIN_MEMORY: u64 = 32 << 20;

/// How many network interfaces a VM can have at once. In the guest, slot N is
/// the platform device `virtio-mmio.N`.
pub const NIC_SLOTS: u8 = 8;

/// How many queue pairs a network interface can have. Each takes the interrupt of one slot.
pub const MAX_QUEUE_PAIRS: u8 = NIC_SLOTS;

/// How many disks a VM with a share can have at once. In the guest, slot N is the platform device
/// `virtio-mmio.M`, where M is 12 + N.
pub const DISK_SLOTS: u8 = 7;

pub struct Config {
    /// From [`open_kvm`](crate::open_kvm).
    pub kvm: File,
    /// Without it the VM is blank, to be [loaded](crate::Vm::load) or [imported](crate::Vm::import).
    pub boot: Option<Boot>,
    pub vcpus: u8,
    /// In bytes. The host gives a page when the guest first touches it.
    pub memory: u64,
    pub paging: Paging,
    /// This process's /proc/self/pagemap. Without it, an export reads all of the memory.
    pub page_map: Option<File>,
    pub share: Option<Share>,
    pub vsock: Vsock,
    /// Makes the kernel verbose, and gets the first 4 MiB of its log.
    pub debug_log: Option<File>,
}

pub struct Boot {
    /// An ELF kernel with a PVH entry point.
    pub kernel: File,
    /// Loaded end to end.
    pub initramfs: Vec<InitramfsPart>,
    /// Follows the parameters that the VMM sets.
    pub command_line: String,
    pub cpu: CpuModel,
}

/// A part of the initramfs.
pub enum InitramfsPart {
    Bytes(Cow<'static, [u8]>),
    /// Read straight into the guest's memory, up to this length.
    File(File, u64),
}

impl InitramfsPart {
    pub fn file(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        Ok(Self::File(file, size))
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, size) => *size,
        }
    }
}

impl Boot {
    pub fn files(&self) -> impl Iterator<Item = &File> {
        let pieces = self.initramfs.iter().filter_map(|piece| match piece {
            InitramfsPart::Bytes(_) => None,
            InitramfsPart::File(file, _) => Some(file),
        });
        pieces.chain([&self.kernel])
    }
}

/// A directory served over virtio-fs, with the mounts beneath it.
pub struct Share {
    pub tag: String,
    /// As the process sees it from [`Machine::start`](crate::Machine::start) on.
    pub root: PathBuf,
    /// This process's /proc/self/fd. In a jail it should be a detached mount,
    /// so that its ".." leads nowhere.
    pub proc_self_fd: File,
}

/// How the host reaches the guest. The guest can open no connection of its own.
#[derive(Default)]
pub struct Vsock {
    /// Each connection to a socket is joined to the guest port beside it.
    pub listeners: Vec<(UnixListener, u32)>,
    /// Holds connections back until the guest has connected to this port.
    pub ready_port: Option<u32>,
}

/// A network interface.
pub struct Nic {
    /// Set up with `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`.
    pub tap: File,
    pub mac: [u8; 6],
}

/// A block device. Open it with `O_DIRECT`, or the host caches what the guest does.
#[non_exhaustive]
pub struct Disk {
    pub file: File,
    /// In bytes, as is the next.
    pub size: u64,
    pub block_size: u32,
    pub is_read_only: bool,
}

impl Disk {
    pub fn new(file: File, size: u64, block_size: u32, is_read_only: bool) -> Self {
        Self {
            file,
            size,
            block_size,
            is_read_only,
        }
    }
}
