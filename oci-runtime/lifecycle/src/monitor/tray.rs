//! Shared memory on which batches pass between a monitor and a command. Unlike a pipe, it never
//! makes the monitor wait.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use runxc_vmm::MAX_BATCH;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

pub struct Tray(File);

impl Tray {
    /// Its size is sealed, so that a monitor cannot make it grow.
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create(
            "tray",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(MAX_BATCH as u64)?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    pub fn put(&self, batch: &[u8]) -> io::Result<()> {
        self.0.write_all_at(batch, 0)
    }

    /// Replaces `batch`.
    pub fn take(&self, len: usize, batch: &mut Vec<u8>) -> io::Result<()> {
        if len > MAX_BATCH {
            return Err(io::ErrorKind::InvalidData.into());
        }
        batch.resize(len, 0);
        self.0.read_exact_at(batch, 0)
    }
}

impl From<OwnedFd> for Tray {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Tray {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
