//! Shared memory on which batches pass between a monitor and a command. Unlike a pipe, it never
//! makes the monitor wait.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use runxc_vmm::MAX_BATCH;

pub struct Tray(File);

impl Tray {
    pub fn new() -> io::Result<Self> {
        crate::sys::sealed_memory("tray", MAX_BATCH).map(Self)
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

#[test]
fn a_monitor_can_neither_grow_it_nor_claim_more_than_it_holds() {
    let (tray, mut batch) = (Tray::new().unwrap(), Vec::new());
    assert!(tray.put(&vec![0; MAX_BATCH + 1]).is_err());
    assert!(tray.take(MAX_BATCH + 1, &mut batch).is_err());
    assert_eq!(batch.capacity(), 0);
}
