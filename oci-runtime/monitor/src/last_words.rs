//! A monitor's stderr: a little shared memory, which its holders read once it has died. Writing
//! there is all that a signal handler can do, and it reaches every container of a pod.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use runxc_error::printable;
use runxc_sys::{self as sys, report};

const SIZE: usize = 4096;

pub struct LastWords(File);

impl LastWords {
    pub fn new() -> io::Result<Self> {
        sys::sealed_memory("last-words", SIZE).map(Self)
    }

    /// A read from any other kind of file might never return.
    pub fn from_monitor(fd: OwnedFd) -> Option<Self> {
        rustix::fs::fcntl_get_seals(&fd)
            .is_ok()
            .then(|| Self(fd.into()))
    }

    pub fn read(&self) -> Option<String> {
        let mut bytes = [0; SIZE];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let text = report::as_one_line(text.trim_end_matches('\0'));
        (!text.is_empty()).then(|| printable(&text))
    }
}

impl AsFd for LastWords {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
