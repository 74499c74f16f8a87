//! Reaches the descriptors behind virtiofsd's handles, for calls that it does not make itself.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use virtiofsd::filesystem::{FileSystem, ZeroCopyWriter};
use virtiofsd::oslib::ReadvFlags;
use virtiofsd::passthrough::PassthroughFs;

use super::{errno, nobody};
use crate::error::os_result;

/// A file that is open in virtiofsd, and unknown to the guest.
pub struct Description {
    backend: Arc<PassthroughFs>,
    inode: u64,
    pub inner: u64,
    pub access: i32,
}

impl Description {
    pub fn open(backend: &Arc<PassthroughFs>, inode: u64, access: i32) -> io::Result<Self> {
        let inner = backend.open(nobody(), inode, false, access as u32)?.0;
        let inner = inner.ok_or_else(|| errno(libc::EIO))?;
        Ok(Self {
            backend: backend.clone(),
            inode,
            inner,
            access,
        })
    }

    pub fn call(&self, call: impl FnMut(i32) -> i32) -> io::Result<()> {
        with_descriptor(&self.backend, self.inode, self.inner, call)
    }
}

impl Drop for Description {
    fn drop(&mut self) {
        close(&self.backend, self.inode, self.inner);
    }
}

/// Closes a handle, if it is open.
pub fn close(backend: &PassthroughFs, inode: u64, inner: u64) {
    // Closing a file can wait for its file system, and virtiofsd would do it with its table of
    // handles locked. While a read is under way, the file is closed at the end of that.
    let release = |_| {
        let released = backend.release(nobody(), inode, 0, inner, false, false, None);
        released.map_or(-1, |()| 0)
    };
    with_descriptor(backend, inode, inner, release).unwrap_or_default();
}

/// Makes a libc call on the descriptor of a handle. virtiofsd shows that only to
/// the sink of a read.
pub fn with_descriptor(
    backend: &PassthroughFs,
    inode: u64,
    inner: u64,
    call: impl FnMut(i32) -> i32,
) -> io::Result<()> {
    struct Sink<F>(F);

    impl<F: FnMut(i32) -> i32> ZeroCopyWriter for Sink<F> {
        fn read_from_file_at(
            &mut self,
            file: &File,
            _: usize,
            _: u64,
            _: Option<ReadvFlags>,
        ) -> io::Result<usize> {
            os_result(self.0(file.as_raw_fd())).map(|_| 0)
        }
    }

    backend
        .read(nobody(), inode, inner, Sink(call), 0, 0, None, 0)
        .map(drop)
}
