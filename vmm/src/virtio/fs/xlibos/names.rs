//! Requests on directories.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::fs::inotify::ReadFlags as Kind;
use rustix::fs::{self, FileType, RenameFlags, SeekFrom};
use virtiofsd::filesystem::{Entry, FileSystem};
use vm_memory::ByteValued;

use super::Call;
use super::describe::flag;
use super::stand_ins::{hide_regular_types, is_device};
use super::wire::{self, Request, ask, is};
use crate::error::os_result;
use crate::virtio::fs::creator::Creator;
use crate::virtio::fs::errno;
use crate::virtio::fs::host::Descriptor;

const MAX_LISTING: usize = 64 << 10;
/// With the longest name.
const MAX_ENTRY: usize = 280;
/// A name that is removed takes a link from its file, and perhaps the last.
const UNLINKED: Kind = Kind::ATTRIB.union(Kind::DELETE_SELF);

/// Returns entries as getdents64 has them, and whether they are the last.
fn read_entries(dir: &Descriptor, room: usize) -> io::Result<(Vec<u8>, bool)> {
    let mut entries = Vec::<u8>::with_capacity(room);
    while room - entries.len() >= MAX_ENTRY {
        let (fd, used) = (dir.as_raw_fd(), entries.len());
        // SAFETY: the kernel fills no more than the spare capacity, and says how much.
        unsafe {
            let spare = entries.as_mut_ptr().add(used);
            match os_result(libc::syscall(libc::SYS_getdents64, fd, spare, room - used))? {
                0 => return Ok((entries, true)),
                len => {
                    entries.set_len(used + len as usize);
                }
            }
        }
    }
    Ok((entries, false))
}

impl Call<'_, '_> {
    /// Takes the guest's new reference back if it cannot be told of the file.
    fn describe_entry(&self, entry: Entry, is_new: bool) -> io::Result<wire::Attr> {
        let file = self.session.resolve(entry.inode);
        let described = file.and_then(|file| self.describe(&file, entry.attr, is_new));
        described.inspect_err(|_| self.session.tables().nodes.forget(entry.inode, 1))
    }

    fn find(&self, name: &CStr) -> io::Result<wire::Attr> {
        let (requests, node) = (&self.server.requests, self.request.node);
        let entry = match self.request.has(ask::AHEAD) {
            true => requests.find_ahead(node, name),
            false => requests.find(node, name),
        }?;
        self.describe_entry(entry, false)
    }

    pub(super) fn lookup(&mut self) -> io::Result<()> {
        if !self.request.has(ask::AHEAD) {
            let name = self.name()?;
            self.reply.attr = (self.glance_at_name(name)?).map_or_else(|| self.find(name), Ok)?;
            self.reply.flags = flag(is::CROWDED, self.is_crowded());
            return Ok(());
        }
        let (mounts, node, session) = (
            &self.server.requests.mounts,
            self.request.node,
            self.session,
        );
        let len = wire::attr_len(self.server.version());
        while !self.parts.is_empty() && self.output.len() >= len {
            let (name, path) = (self.name()?, || session.tables().nodes.path(node));
            // It must not wait for a file system that nobody has asked for.
            let is_mount = mounts.is_mount_point(path, &name.to_string_lossy());
            let found = (!is_mount).then(|| self.find(name).ok()).flatten();
            self.output
                .write(&found.unwrap_or_default().as_slice()[..len]);
            self.reply.value += 1;
        }
        Ok(())
    }

    pub(super) fn list(&mut self) -> io::Result<()> {
        let (Request { node, other, .. }, session) = (self.request, self.session);
        let offset = self.request.offset;
        let dir = match other {
            0 => Arc::new(session.host.open_directory(&*session.resolve(node)?)?),
            handle => session.handle(handle)?.file,
        };
        if other != 0 || offset != 0 {
            fs::seek(&*dir, SeekFrom::Start(offset))?;
        }
        let (mut entries, is_last) = read_entries(&dir, self.output.len().min(MAX_LISTING))?;
        if !session.watches.is_untouched(node) {
            hide_regular_types(&dir, &mut entries);
        }
        self.reply.value = self.output.write(&entries) as u64;
        self.reply.flags = if is_last { is::LAST } else { 0 };
        // Positions in an overlay mean the same only to the same descriptor.
        self.reply.extra = other;
        if other == 0 && !is_last {
            session.check_room()?;
            self.reply.extra = (session.tables()).adopt(node, &dir, libc::O_DIRECTORY as u32)?;
        }
        Ok(())
    }

    pub(super) fn make(&mut self) -> io::Result<()> {
        let (request, context) = (self.request, self.context());
        let Request { node, mode, .. } = request;
        let (name, target) = (self.name().ok(), self.name().ok());
        let requests = (self.server.requests).numbering(self.is_queued().then_some(request.other));
        if let Some(name) = name.filter(|_| is_device(mode) && !self.is_queued()) {
            let entry = self.make_device(name, mode, request.offset as u32)?;
            self.reply.attr = self.describe_entry(entry, true)?;
            return Ok(());
        }
        let more = self.groups();
        let (kind, umask, mut handle) = (FileType::from_raw_mode(mode), request.umask, None);
        let created = name.map(|name| (node, Kind::CREATE, name));
        let entry =
            (self.window).change_names(created.as_slice(), || match (kind, name, target) {
                (FileType::RegularFile, ..) => {
                    let (creator, flags) =
                        (Creator::new(context, umask, more), libc::O_RDWR as u32);
                    let made = requests.create_file(creator, node, name, mode, flags)?;
                    handle = Some(made.1);
                    Ok(made.0)
                }
                (FileType::Directory, Some(name), _) => {
                    requests.mkdir(context, node, name, mode, umask, more)
                }
                (FileType::Symlink, Some(name), Some(target)) => {
                    requests.symlink(context, target, node, name, more)
                }
                (_, Some(name), _) => requests.mknod(
                    context,
                    node,
                    name,
                    mode,
                    request.offset as u32,
                    umask,
                    more,
                ),
                _ => Err(errno(libc::EINVAL)),
            })?;
        let new = entry.inode;
        if !self.is_queued() {
            self.made = handle.and_then(|id| Some(self.session.handle(id).ok()?.file));
            let described = self.describe_entry(entry, true);
            self.reply.attr =
                described.inspect_err(|_| _ = handle.map(|h| self.session.release(h)))?;
        }
        if handle.is_some() {
            self.server.change_hold(new, |hold| {
                hold.has_readers = true;
                std::mem::replace(&mut hold.writer, handle)
            })?;
        }
        let is_watched = self.reply.attr.flags & is::WATCHED != 0;
        if kind == FileType::Directory && is_watched && self.is_empty(new).unwrap_or(false) {
            self.reply.attr.flags |= is::EMPTY;
        }
        Ok(())
    }

    fn is_empty(&self, node: u64) -> io::Result<bool> {
        const DOTS: usize = 2 * 24;
        let dir = (self.session.host).open_directory(&*self.session.resolve(node)?)?;
        let (entries, is_last) = read_entries(&dir, 2 * MAX_ENTRY)?;
        Ok(is_last && entries.len() == DOTS)
    }

    pub(super) fn link(&mut self) -> io::Result<()> {
        let (Request { node, other, .. }, name) = (self.request, self.name()?);
        let (requests, context) = (&self.server.requests, self.context());
        self.server.failures.check(other)?;
        if is_device(self.request.mode) {
            self.expect_device_in(node)?;
        }
        self.window.expect(other, Kind::ATTRIB);
        let link = || requests.link(context, other, node, name);
        let entry = self
            .window
            .change_names(&[(node, Kind::CREATE, name)], link)?;
        self.session.tables().nodes.forget(entry.inode, 1);
        Ok(())
    }

    pub(super) fn unlink(&mut self) -> io::Result<()> {
        let (request, name) = (self.request, self.name()?);
        let (requests, context, node) = (&self.server.requests, self.context(), request.node);
        if request.has(ask::LAST_USE) {
            self.session.watches.forgo(request.other);
        }
        self.window.expect(request.other, UNLINKED);
        let remove = || match FileType::from_raw_mode(request.mode) {
            FileType::Directory => requests.rmdir(context, node, name),
            _ => requests.unlink(context, node, name),
        };
        let removed = (self.window).change_names(&[(node, Kind::DELETE, name)], remove);
        if request.has(ask::LAST_USE) && (removed.is_ok() || self.is_queued()) {
            self.forget(request.other);
        }
        removed
    }

    pub(super) fn rename(&mut self) -> io::Result<()> {
        let (request, old, new) = (self.request, self.name()?, self.name()?);
        let (requests, context) = (&self.server.requests, self.context());
        let (from, to, moved, replaced) =
            (request.node, request.other, request.offset, request.size);
        self.server.failures.check(moved)?;
        let flags = RenameFlags::from_bits_retain(request.flags);
        let leaves_whiteout = flags.contains(RenameFlags::WHITEOUT);
        if is_device(request.mode) {
            self.expect_device_in(to)?;
        }
        if is_device(request.mode) || leaves_whiteout {
            self.expect_device_in(from)?;
        }
        let changes = [
            (from, Kind::MOVED_FROM, old),
            (to, Kind::MOVED_TO, new),
            (to, Kind::MOVED_FROM, new),
            (from, Kind::MOVED_TO, old),
        ];
        let (count, fate) = match request.has(RenameFlags::EXCHANGE.bits()) {
            true => (4, Kind::MOVE_SELF),
            false => (2, UNLINKED),
        };
        self.window.expect(moved, Kind::MOVE_SELF);
        self.window.expect(replaced, fate);
        let flags = (flags - RenameFlags::WHITEOUT).bits();
        let rename = || requests.rename(context, from, old, to, new, flags);
        self.window.change_names(&changes[..count], rename)?;
        if leaves_whiteout {
            let whiteout = self.make_device(old, libc::S_IFCHR, 0)?;
            self.session.tables().nodes.forget(whiteout.inode, 1);
        }
        Ok(())
    }
}
