//! Shared memory in which pages and batches pass between a monitor and a command. Unlike a pipe, it
//! never makes the monitor wait.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use memmap2::{Mmap, MmapOptions};
use runxc_vmm::MAX_BATCH;

pub struct PageBuffer(pub(crate) File);

impl PageBuffer {
    pub fn new() -> io::Result<Self> {
        runxc_sys::sealed_memory("pages", MAX_BATCH).map(Self)
    }

    pub fn put(&self, batch: &[u8]) -> io::Result<()> {
        self.0.write_all_at(batch, 0)
    }

    /// For pages, which are only summed and written out. What is parsed must be [taken](Self::take),
    /// because the monitor can change the buffer at any time.
    pub(crate) fn map(&self) -> io::Result<Mmap> {
        // SAFETY: the file cannot shrink, and nothing depends on the value of a byte in it.
        unsafe { MmapOptions::new().len(MAX_BATCH).map(&self.0) }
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

impl From<OwnedFd> for PageBuffer {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for PageBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[test]
fn a_monitor_can_neither_grow_it_nor_claim_more_than_it_holds() {
    let (buffer, mut batch) = (PageBuffer::new().unwrap(), Vec::new());
    assert!(buffer.put(&vec![0; MAX_BATCH + 1]).is_err());
    assert!(buffer.take(MAX_BATCH + 1, &mut batch).is_err());
    assert_eq!(batch.capacity(), 0);
}
