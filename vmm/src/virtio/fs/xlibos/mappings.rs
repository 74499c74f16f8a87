//! Requests on the files in the DAX window: programs, and those that have shared mappings.

use std::{io, ptr};

use libc::{FUTEX_WAKE, OVERLAYFS_SUPER_MAGIC, SYS_futex};
use rustix::fs::inotify::ReadFlags as Kind;
use rustix::fs::{OFlags, fstatfs};
use rustix::mm::{self, MapFlags, ProtFlags};
use virtiofsd::filesystem::SetattrValid;
use virtiofsd::fuse::SetattrIn;

use super::wire::ask::{ANY_SIZE, FOR_READING, FOR_WRITING};
use super::{Call, Server};
use crate::dax::{DaxWindow, Extent, Need, Usage};
use crate::error::os_result;
use crate::layout::PAGE;
use crate::state::StateError;
use crate::virtio::fs::errno;

impl Server {
    pub(super) fn dax(&self) -> Option<&DaxWindow> {
        self.coherence.watches.dax.as_deref()
    }

    fn open_dax(&self) -> io::Result<&DaxWindow> {
        (self.dax().filter(|dax| dax.takes_files())).ok_or(errno(libc::EOPNOTSUPP))
    }

    fn check_size(&self, dax: &DaxWindow, node: u64, offered: u64) {
        let attr = (self.requests.session.resolve(node)).and_then(|file| file.attr());
        if !attr.is_ok_and(|attr| attr.size.div_ceil(PAGE) >= offered / PAGE) {
            dax.revoke(node);
        }
    }

    pub(super) fn has_sizes_to_check(&self) -> bool {
        self.dax().is_some_and(DaxWindow::has_changed)
    }

    pub(super) fn check_sizes(&self) {
        if let Some(dax) = self.dax() {
            for (node, offered) in dax.take_changed() {
                self.check_size(dax, node, offered);
            }
        }
    }

    pub(super) fn unmap(&self, node: u64) {
        if let Some(dax) = self.dax() {
            dax.unmap(node);
        }
    }

    pub(super) fn mapped(&self) -> Vec<(u64, Extent)> {
        self.dax().map_or(Vec::new(), DaxWindow::extents)
    }

    pub(super) fn restore_mapped(&self, extents: Vec<(u64, Extent)>) -> Result<(), StateError> {
        match self.dax() {
            Some(dax) => dax.restore(extents),
            None if extents.is_empty() => Ok(()),
            None => Err(StateError::Unfit(
                "the saved guest has a DAX window, and this VM has none".into(),
            )),
        }
    }
}

impl Call<'_, '_> {
    pub(super) fn map(&mut self) -> io::Result<()> {
        let (server, node) = (self.server, self.request.node);
        let dax = server.open_dax()?;
        let (usage, access) = match self.request.flags & (FOR_READING | FOR_WRITING) {
            0 => (Usage::Program, OFlags::RDONLY),
            FOR_READING => (Usage::SharedReading, OFlags::RDONLY),
            _ => (Usage::SharedWriting, OFlags::RDWR),
        };
        // On an overlay, an older descriptor would map the file as it was before a copy-up.
        let inode = self.session.resolve(node)?;
        let open = || {
            // A later copy-up would leave it behind.
            if usage == Usage::SharedReading && fstatfs(&inode.fd)?.f_type == OVERLAYFS_SUPER_MAGIC
            {
                return Err(errno(libc::EXDEV));
            }
            self.session.open_file(node, &inode, access)
        };
        let size = inode.attr()?.size;
        let need = Need {
            node,
            usage,
            len: size.next_multiple_of(PAGE),
            is_any_size: self.request.has(ANY_SIZE),
        };
        let extent = dax.map(need, open)?;
        // From here on, the watch tells of a truncation.
        let is_watched = server.coherence.watches.status(node).is_some()
            || (usage.is_shared() && server.watch(&inode, None, false).unwrap_or(false));
        let is_same = || inode.attr().is_ok_and(|now| now.size == size);
        if !is_watched || (usage == Usage::Program && !is_same()) {
            self.unmap();
            return Err(errno(libc::ESTALE));
        }
        server.check_size(dax, node, extent.len);
        (self.reply.value, self.reply.extra) = (extent.offset, extent.len);
        Ok(())
    }

    pub(super) fn unmap(&mut self) {
        let node = self.request.node;
        if (self.server.dax()).is_some_and(|dax| dax.usage_of(node) == Some(Usage::SharedWriting)) {
            self.window.expect(node, Kind::CLOSE_WRITE);
        }
        self.server.unmap(node);
    }

    /// Setting only this time raises the event that a write would.
    pub(super) fn touch(&mut self) -> io::Result<()> {
        let (node, now) = (
            self.request.node,
            SetattrValid::MTIME | SetattrValid::MTIME_NOW,
        );
        self.window.expect(node, Kind::MODIFY);
        let (inode, file) = (
            self.session.resolve(node)?,
            self.server.held(node, FOR_WRITING),
        );
        (self.session.host).change(&inode, file.as_deref(), &SetattrIn::default(), now)
    }

    /// Any mapping of a file leads to its futexes. The window's may have just been given up.
    pub(super) fn wake(&mut self) -> io::Result<()> {
        self.server.open_dax()?;
        let file = self.server.file(self.request.node, FOR_READING)?;
        let (offset, within) = (self.request.offset, self.request.offset % PAGE);
        let (len, anywhere) = (PAGE as usize, ptr::null_mut());
        // SAFETY: makes a new mapping, which only the kernel looks at, and ends it.
        unsafe {
            let (protection, flags) = (ProtFlags::READ, MapFlags::SHARED);
            let page = mm::mmap(anywhere, len, protection, flags, &*file, offset - within)?;
            let word = page.byte_add(within as usize);
            let woken = os_result(libc::syscall(SYS_futex, word, FUTEX_WAKE, i32::MAX));
            mm::munmap(page, len)?;
            woken.map(drop)
        }
    }
}
