//! Stands between the guest's FUSE requests and virtiofsd's passthrough file
//! system, which trusts them more than we can. Each name, flag and offset is
//! checked here, and each number is translated.

use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use virtiofsd::filesystem::*;
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::passthrough::PassthroughFs;
use virtiofsd::soft_idmap::Id;

use super::mounts::Mounts;
use super::nodes::stale;
use super::resolve::Pinned;
use super::session::{Handle, OPEN_FLAGS, Session};
use super::{Changes, Limits, component, descriptor, errno};
use crate::error::os_result;

/// So that one request cannot hold a thread for long. Callers expect short copies.
const MAX_COPY: u64 = 64 << 20;

#[derive(Clone)]
pub struct Guard {
    backend: Arc<PassthroughFs>,
    pub session: Arc<Session>,
    pub mounts: Arc<Mounts>,
    sets_groups: bool,
    /// Its look-ups are those that go with a directory's listing.
    is_for_listings: bool,
}

impl Guard {
    pub fn new(
        backend: PassthroughFs,
        mounts: Mounts,
        changes: Arc<Changes>,
        limits: Limits,
    ) -> Self {
        let backend = Arc::new(backend);
        Self {
            session: Arc::new(Session::new(backend.clone(), changes, limits)),
            backend,
            mounts: mounts.into(),
            sets_groups: may_set_groups(),
            is_for_listings: false,
        }
    }

    pub fn for_listings(&self) -> Self {
        Self {
            is_for_listings: true,
            ..self.clone()
        }
    }

    fn resolve(&self, node: u64) -> io::Result<Pinned<'_>> {
        self.session.resolve(node)
    }

    fn handle(&self, handle: u64) -> io::Result<Handle> {
        self.session.handle(handle)
    }

    /// The guest names the supplementary group by which its user may create a file.
    /// virtiofsd fails if it cannot join that group, and leaves it again only if it
    /// also changed user. A server that cannot do so has its user's groups already.
    fn usable(&self, ctx: Context, mut more: Extensions) -> Extensions {
        if !self.sets_groups || ctx.uid.is_root() {
            more.sup_gids.clear();
        }
        more
    }

    /// Runs a request that answers with the entry for `name` in `parent`.
    fn entry(
        &self,
        parent: u64,
        name: &CStr,
        find: impl FnOnce(u64) -> io::Result<Entry>,
    ) -> io::Result<Entry> {
        component(name)?;
        let directory = self.resolve(parent)?;
        let entry = find(directory.inode)?;
        self.session.tables().nodes.enter(parent, name, entry)
    }

    fn remove(
        &self,
        parent: u64,
        name: &CStr,
        remove: impl FnOnce(u64) -> io::Result<()>,
    ) -> io::Result<()> {
        component(name)?;
        remove(self.resolve(parent)?.inode)?;
        self.session.tables().nodes.unlink(parent, name);
        Ok(())
    }
}

fn may_set_groups() -> bool {
    // SAFETY: changes nothing. The kernel checks for the right, then faults on the list.
    let probe = os_result(unsafe { libc::syscall(libc::SYS_setgroups, 1, 0) });
    let is_root = rustix::process::geteuid().is_root();
    is_root && probe.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

/// virtiofsd panics on an offset that does not fit an `off_t`.
fn check_range(offset: u64, size: u32) -> io::Result<()> {
    match offset.checked_add(size.into()).map(i64::try_from) {
        Some(Ok(_)) => Ok(()),
        _ => Err(errno(libc::EINVAL)),
    }
}

type Opened = io::Result<(Option<u64>, OpenOptions)>;

impl FileSystem for Guard {
    type Inode = u64;
    type Handle = u64;
    type DirIter = <PassthroughFs as FileSystem>::DirIter;

    fn init(&self, capable: FsOptions) -> io::Result<FsOptions> {
        self.session.begin(capable)
    }

    fn destroy(&self) {
        self.session.end();
    }

    fn lookup(&self, ctx: Context, parent: u64, name: &CStr) -> io::Result<Entry> {
        let path = || self.session.tables().nodes.path(parent);
        if self.is_for_listings && self.mounts.is_mount_point(path, &name.to_string_lossy()) {
            // A listing must not wait for a file system that it only names. This means no attributes.
            return Ok(Entry {
                inode: 0,
                generation: 0,
                attr: Attr::default(),
                attr_timeout: Duration::ZERO,
                entry_timeout: Duration::ZERO,
            });
        }
        let found = self.entry(parent, name, |parent| {
            self.backend.lookup(ctx, parent, name)
        });
        if found.is_err() {
            self.session.tables().end_retry(ctx);
        }
        found
    }

    fn forget(&self, _: Context, node: u64, count: u64) {
        self.session.tables().nodes.forget(node, count);
    }

    fn getattr(&self, ctx: Context, node: u64, _: Option<u64>) -> io::Result<(Attr, Duration)> {
        let reply = self.backend.getattr(ctx, self.resolve(node)?.inode, None)?;
        self.session.tables().nodes.get(node)?.tell(&reply.0);
        Ok(reply)
    }

    fn setattr(
        &self,
        ctx: Context,
        node: u64,
        attr: SetattrIn,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> io::Result<(Attr, Duration)> {
        let session = &self.session;
        let handle = handle.map(|handle| session.handle(handle)).transpose()?;
        let (file, handle) = (self.resolve(node)?, handle.map(|handle| handle.inner));
        if valid.contains(SetattrValid::SIZE | SetattrValid::KILL_SUIDGID) {
            session.drop_privileges(node)?;
        }
        let reply = self.backend.setattr(ctx, file.inode, attr, handle, valid)?;
        session.tables().nodes.get(node)?.tell(&reply.0);
        Ok(reply)
    }

    fn readlink(&self, ctx: Context, node: u64) -> io::Result<Vec<u8>> {
        self.backend.readlink(ctx, self.resolve(node)?.inode)
    }

    fn symlink(
        &self,
        ctx: Context,
        target: &CStr,
        parent: u64,
        name: &CStr,
        more: Extensions,
    ) -> io::Result<Entry> {
        let more = self.usable(ctx, more);
        self.entry(parent, name, |parent| {
            self.backend.symlink(ctx, target, parent, name, more)
        })
    }

    fn mknod(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        umask: u32,
        more: Extensions,
    ) -> io::Result<Entry> {
        let more = self.usable(ctx, more);
        if !matches!(
            mode & libc::S_IFMT,
            libc::S_IFREG | libc::S_IFIFO | libc::S_IFSOCK
        ) {
            return Err(errno(libc::EPERM));
        }
        self.entry(parent, name, |parent| {
            self.backend.mknod(ctx, parent, name, mode, 0, umask, more)
        })
    }

    fn mkdir(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        umask: u32,
        more: Extensions,
    ) -> io::Result<Entry> {
        let more = self.usable(ctx, more);
        self.entry(parent, name, |parent| {
            self.backend.mkdir(ctx, parent, name, mode, umask, more)
        })
    }

    fn unlink(&self, ctx: Context, parent: u64, name: &CStr) -> io::Result<()> {
        self.remove(parent, name, |parent| {
            self.backend.unlink(ctx, parent, name)
        })
    }

    fn rmdir(&self, ctx: Context, parent: u64, name: &CStr) -> io::Result<()> {
        self.remove(parent, name, |parent| self.backend.rmdir(ctx, parent, name))
    }

    fn rename(
        &self,
        ctx: Context,
        from: u64,
        old: &CStr,
        to: u64,
        new: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        component(old).and(component(new))?;
        // A whiteout is a device node.
        if flags & libc::RENAME_WHITEOUT != 0 {
            return Err(errno(libc::EINVAL));
        }
        let (source, target) = (self.resolve(from)?, self.resolve(to)?);
        self.backend
            .rename(ctx, source.inode, old, target.inode, new, flags)?;
        let nodes = &mut self.session.tables().nodes;
        nodes.rename((from, old), (to, new), flags & libc::RENAME_EXCHANGE != 0);
        Ok(())
    }

    fn link(&self, ctx: Context, node: u64, parent: u64, name: &CStr) -> io::Result<Entry> {
        let kind = self.session.tables().nodes.get(node)?.mode & libc::S_IFMT;
        if matches!(kind, libc::S_IFCHR | libc::S_IFBLK) {
            return Err(errno(libc::EPERM));
        }
        let file = self.resolve(node)?;
        self.entry(parent, name, |parent| {
            self.backend.link(ctx, file.inode, parent, name)
        })
    }

    fn open(&self, ctx: Context, node: u64, unprivileged: bool, flags: u32) -> Opened {
        let session = &self.session;
        if unprivileged {
            session.drop_privileges(node)?;
        }
        let (handle, options) = session.open_fresh(ctx, node, flags & OPEN_FLAGS)?;
        Ok((Some(handle), options))
    }

    fn create(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: bool,
        flags: u32,
        umask: u32,
        more: Extensions,
    ) -> io::Result<(Entry, Option<u64>, OpenOptions)> {
        const EXCLUSIVE: u32 = libc::O_EXCL as u32;
        let more = self.usable(ctx, more);
        component(name)?;
        let session = &self.session;
        session.check_room()?;
        let (directory, allowed) = (self.resolve(parent)?, flags & OPEN_FLAGS);
        let (entry, inner, _) = match self.backend.create(
            ctx,
            directory.inode,
            name,
            mode,
            false,
            allowed | EXCLUSIVE,
            umask,
            more,
        ) {
            // The host has just made it. The guest must check its permissions.
            Err(error)
                if error.kind() == io::ErrorKind::AlreadyExists && flags & EXCLUSIVE == 0 =>
            {
                session.tables().expect_retry(ctx);
                return Err(stale());
            }
            created => created?,
        };
        let inode = entry.inode;
        let mut tables = session.tables();
        let entered = tables.nodes.enter(parent, name, entry).and_then(|entry| {
            let handle = tables.adopt(entry.inode, inner, allowed)?;
            Ok((entry, Some(handle), OpenOptions::empty()))
        });
        drop(tables);
        if let (Err(_), Some(inner)) = (&entered, inner) {
            descriptor::close(&self.backend, inode, inner);
        }
        entered
    }

    fn read<W: ZeroCopyWriter>(
        &self,
        ctx: Context,
        _: u64,
        handle: u64,
        sink: W,
        size: u32,
        offset: u64,
        _: Option<u64>,
        flags: u32,
    ) -> io::Result<usize> {
        let Handle { inode, inner, .. } = self.handle(handle)?;
        // Read-ahead asks for whole pages, even at the very end of the range.
        let size = (i64::MAX as u64).saturating_sub(offset).min(size.into()) as u32;
        check_range(offset, size)?;
        self.backend
            .read(ctx, inode, inner, sink, size, offset, None, flags)
    }

    fn write<R: ZeroCopyReader>(
        &self,
        ctx: Context,
        _: u64,
        handle: u64,
        source: R,
        size: u32,
        offset: u64,
        _: Option<u64>,
        delayed: bool,
        unprivileged: bool,
        flags: u32,
    ) -> io::Result<usize> {
        check_range(offset, size)?;
        let session = &self.session;
        let Handle {
            node, inode, inner, ..
        } = session.for_writing(handle)?;
        if unprivileged {
            session.drop_privileges(node)?;
        }
        self.backend.write(
            ctx, inode, inner, source, size, offset, None, delayed, false, flags,
        )
    }

    fn flush(&self, ctx: Context, _: u64, handle: u64, owner: u64) -> io::Result<()> {
        let Handle { inode, inner, .. } = self.handle(handle)?;
        self.backend.flush(ctx, inode, inner, owner)
    }

    fn fsync(&self, ctx: Context, _: u64, data_only: bool, handle: u64) -> io::Result<()> {
        let Handle { inode, inner, .. } = self.handle(handle)?;
        self.backend.fsync(ctx, inode, data_only, inner)
    }

    fn fallocate(
        &self,
        ctx: Context,
        _: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let Handle { inode, inner, .. } = self.session.for_writing(handle)?;
        self.backend
            .fallocate(ctx, inode, inner, mode, offset, length)
    }

    fn release(
        &self,
        _: Context,
        _: u64,
        _: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> io::Result<()> {
        self.session.release(handle)
    }

    fn statfs(&self, ctx: Context, node: u64) -> io::Result<libc::statvfs64> {
        self.backend.statfs(ctx, self.resolve(node)?.inode)
    }

    fn setxattr(
        &self,
        ctx: Context,
        node: u64,
        name: &CStr,
        value: &[u8],
        flags: u32,
        more: SetxattrFlags,
    ) -> io::Result<()> {
        self.backend
            .setxattr(ctx, self.resolve(node)?.inode, name, value, flags, more)
    }

    fn getxattr(
        &self,
        ctx: Context,
        node: u64,
        name: &CStr,
        size: u32,
    ) -> io::Result<GetxattrReply> {
        self.backend
            .getxattr(ctx, self.resolve(node)?.inode, name, size)
    }

    fn listxattr(&self, ctx: Context, node: u64, size: u32) -> io::Result<ListxattrReply> {
        self.backend.listxattr(ctx, self.resolve(node)?.inode, size)
    }

    fn removexattr(&self, ctx: Context, node: u64, name: &CStr) -> io::Result<()> {
        self.backend
            .removexattr(ctx, self.resolve(node)?.inode, name)
    }

    fn opendir(&self, _: Context, node: u64, _: u32) -> Opened {
        let handle = self.session.open(node, libc::O_DIRECTORY as u32)?;
        Ok((Some(handle), OpenOptions::empty()))
    }

    fn readdir(
        &self,
        ctx: Context,
        _: u64,
        handle: u64,
        size: u32,
        offset: u64,
    ) -> io::Result<Self::DirIter> {
        let Handle { inode, inner, .. } = self.handle(handle)?;
        self.backend.readdir(ctx, inode, inner, size, offset)
    }

    fn fsyncdir(&self, ctx: Context, node: u64, data_only: bool, handle: u64) -> io::Result<()> {
        self.fsync(ctx, node, data_only, handle)
    }

    fn releasedir(&self, _: Context, _: u64, _: u32, handle: u64) -> io::Result<()> {
        self.session.release(handle)
    }

    fn lseek(
        &self,
        ctx: Context,
        _: u64,
        handle: u64,
        offset: u64,
        whence: u32,
    ) -> io::Result<u64> {
        let Handle { inode, inner, .. } = self.handle(handle)?;
        self.backend.lseek(ctx, inode, inner, offset, whence)
    }

    fn copyfilerange(
        &self,
        ctx: Context,
        _: u64,
        source: u64,
        from: u64,
        _: u64,
        sink: u64,
        to: u64,
        length: u64,
        flags: u64,
    ) -> io::Result<usize> {
        let source = self.handle(source)?;
        let sink = self.session.for_writing(sink)?;
        let length = length.min(MAX_COPY);
        self.backend.copyfilerange(
            ctx,
            source.inode,
            source.inner,
            from,
            sink.inode,
            sink.inner,
            to,
            length,
            flags,
        )
    }

    fn syncfs(&self, ctx: Context, node: u64) -> io::Result<()> {
        self.backend.syncfs(ctx, self.resolve(node)?.inode)
    }
}
