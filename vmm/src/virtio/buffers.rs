//! One direction of a descriptor chain, as a run of bytes in guest memory.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use smallvec::SmallVec;
use vm_memory::VolatileSlice;

use super::Fault;
use crate::error::os_result;

/// Reading and writing use bytes up from the front. The guest can change them
/// at any moment, so copy out whatever is to be checked.
#[derive(Default)]
pub struct Buffers<'a> {
    slices: SmallVec<[VolatileSlice<'a>; 2]>,
    /// How many of them are used up.
    spent: usize,
    len: usize,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub fn append(&mut self, slice: VolatileSlice<'a>) {
        self.len += slice.len();
        self.slices.push(slice);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn count(&self) -> usize {
        self.slices.len() - self.spent
    }

    pub fn slices(&self) -> impl Iterator<Item = &VolatileSlice<'a>> {
        self.slices[self.spent..].iter()
    }

    /// The next piece of at most `limit` bytes.
    #[inline]
    fn take(&mut self, limit: usize) -> Option<VolatileSlice<'a>> {
        let front = self.slices.get_mut(self.spent).filter(|_| limit > 0)?;
        let piece = match front.split_at(limit) {
            Ok((piece, rest)) if !rest.is_empty() => {
                *front = rest;
                piece
            }
            _ => {
                self.spent += 1;
                *front
            }
        };
        self.len -= piece.len();
        Some(piece)
    }

    /// Takes the first `count` bytes, to be used on their own.
    pub fn split_front(&mut self, count: usize) -> Result<Self, Fault> {
        let mut front = Self::default();
        while front.len < count {
            front.append(self.take(count - front.len).ok_or(Fault::Short)?);
        }
        Ok(front)
    }

    /// Returns how many bytes there were.
    #[inline]
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while let Some(piece) = self.take(bytes.len() - done) {
            done += piece.copy_to(&mut bytes[done..]);
        }
        done
    }

    /// Returns how many bytes fitted.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let mut done = 0;
        while let Some(piece) = self.take(bytes.len() - done) {
            piece.copy_from(&bytes[done..]);
            done += piece.len();
        }
        done
    }

    /// One readv(2) of at most `limit` bytes.
    pub fn read_from(&mut self, source: impl AsFd, limit: usize) -> io::Result<usize> {
        let fd = source.as_fd().as_raw_fd();
        // SAFETY: the vectors lie in guest memory, to which no reference exists.
        self.transfer(limit, |vectors, count| unsafe {
            libc::readv(fd, vectors, count)
        })
    }

    /// One writev(2) of at most `limit` bytes.
    pub fn write_to(&mut self, sink: impl AsFd, limit: usize) -> io::Result<usize> {
        let fd = sink.as_fd().as_raw_fd();
        // SAFETY: the vectors lie in guest memory, which is mapped for 'a.
        self.transfer(limit, |vectors, count| unsafe {
            libc::writev(fd, vectors, count)
        })
    }

    /// One preadv2(2) of at most `limit` bytes.
    pub fn read_at(&mut self, source: impl AsFd, offset: i64, limit: usize) -> io::Result<usize> {
        let fd = source.as_fd().as_raw_fd();
        // SAFETY: the vectors lie in guest memory, to which no reference exists.
        self.transfer(limit, |vectors, count| unsafe {
            libc::syscall(libc::SYS_preadv2, fd, vectors, count, offset, 0, 0) as isize
        })
    }

    /// One pwritev2(2). Without an offset it appends, and leaves the file's position at the end.
    pub fn write_at(&mut self, sink: impl AsFd, offset: Option<i64>) -> io::Result<usize> {
        let fd = sink.as_fd().as_raw_fd();
        let mut write = |offset: i64| {
            // SAFETY: the vectors lie in guest memory, which is mapped for 'a.
            self.transfer(usize::MAX, |vectors, count| unsafe {
                libc::syscall(libc::SYS_pwritev2, fd, vectors, count, offset, 0, 0) as isize
            })
        };
        match offset {
            Some(offset) => write(offset),
            None => appending(&sink, || write(-1)),
        }
    }

    fn transfer(
        &mut self,
        mut limit: usize,
        call: impl FnOnce(*const libc::iovec, i32) -> isize,
    ) -> io::Result<usize> {
        let vector = |slice: &VolatileSlice| {
            let iov_len = slice.len().min(limit);
            limit -= iov_len;
            let iov_base = slice.ptr_guard_mut().as_ptr().cast();
            libc::iovec { iov_base, iov_len }
        };
        let vectors: Vec<_> = self.slices().map(vector).collect();
        let done = os_result(call(vectors.as_ptr(), vectors.len() as i32))? as usize;
        let mut left = done;
        while let Some(piece) = self.take(left) {
            left -= piece.len();
        }
        Ok(done)
    }
}

/// Makes a write go to the end of the file. RWF_APPEND would do that in one call, but the overlayfs
/// of older hosts, such as Linux 6.1, ignores it and overwrites the file. No other write meets the
/// flag: a file system has one at a time, and the guest holds the inode's lock for a copy.
pub fn appending<T>(file: impl AsFd, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let flags = fcntl_getfl(&file)?;
    fcntl_setfl(&file, flags | OFlags::APPEND)?;
    let written = write();
    fcntl_setfl(&file, flags)?;
    written
}
