//! The few `ioctl`s that a guest may have made on a file.

use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

use super::Call;
use crate::error::os_result;
use crate::seccomp::FS_IOC_FIEMAP;
use crate::virtio::fs::errno;

const NO_COMPRESSION: IFlags = IFlags::from_bits_retain(0x400);
/// Among the others, one leaves a project's quota, and one has names ignore their case.
const CHANGEABLE: IFlags = IFlags::COMPRESSED
    .union(NO_COMPRESSION)
    .union(IFlags::DIRSYNC)
    .union(IFlags::NOATIME)
    .union(IFlags::NOCOW)
    .union(IFlags::NODUMP)
    .union(IFlags::NOTAIL)
    .union(IFlags::SECURE_REMOVAL)
    .union(IFlags::SYNC)
    .union(IFlags::TOPDIR)
    .union(IFlags::UNRM);

/// `struct fiemap` and `struct fiemap_extent`, in words of 8 bytes.
const HEADER_WORDS: usize = 4;
const EXTENT_WORDS: usize = 7;
const MAX_EXTENTS: usize = 4096;
/// `FIEMAP_FLAG_SYNC` and `FIEMAP_FLAG_XATTR`.
const FIEMAP_FLAGS: u32 = 3;

impl Call<'_, '_> {
    pub(super) fn clone_range(&mut self) -> io::Result<()> {
        let (request, from) = (self.request, self.number()?);
        let (source, sink) = self.source_and_sink()?;
        let range = libc::file_clone_range {
            src_fd: source.as_raw_fd().into(),
            src_offset: from,
            src_length: request.size,
            dest_offset: request.offset,
        };
        // SAFETY: the kernel only reads the range.
        os_result(unsafe { libc::ioctl(sink.as_raw_fd(), libc::FICLONERANGE, &range) })?;
        self.reply.value = match request.size {
            0 => (self.session.resolve(request.other)?.attr()?.size).saturating_sub(from),
            size => size,
        };
        Ok(())
    }

    pub(super) fn get_flags(&mut self) -> io::Result<()> {
        let file = self.server.any_file(self.request.node)?;
        self.reply.value = ioctl_getflags(&*file)?.bits().into();
        Ok(())
    }

    pub(super) fn set_flags(&mut self) -> io::Result<()> {
        let file = self.server.any_file(self.request.node)?;
        let flags = IFlags::from_bits_retain(self.request.mode);
        if !CHANGEABLE.contains(flags ^ ioctl_getflags(&*file)?) {
            return Err(errno(libc::EPERM));
        }
        Ok(ioctl_setflags(&*file, flags)?)
    }

    /// With no room for any, they are only counted.
    pub(super) fn extents(&mut self) -> io::Result<()> {
        let (request, file) = (self.request, self.server.any_file(self.request.node)?);
        let room = (self.output.len() / (EXTENT_WORDS * 8)).min(MAX_EXTENTS);
        let flags = request.mode & FIEMAP_FLAGS;
        let mut map = vec![request.offset, request.other, flags.into(), room as u64];
        map.resize(HEADER_WORDS + room * EXTENT_WORDS, 0);
        // SAFETY: the header says how many extents it has room for.
        os_result(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, map.as_mut_ptr()) })?;
        self.reply.value = map[2] >> 32;
        let words = map[HEADER_WORDS..].iter();
        for word in words.take(self.reply.value as usize * EXTENT_WORDS) {
            self.output.write(&word.to_le_bytes());
        }
        Ok(())
    }
}
