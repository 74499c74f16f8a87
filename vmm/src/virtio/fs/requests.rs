//! Carries out the FUSE requests that virtiofsd has parsed. It trusts no name, flag or number in them.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FallocateFlags, FileType, Mode, OFlags, RenameFlags};
use virtiofsd::filesystem::*;
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::read_dir::ReadDir;

use super::attributes::Sized;
use super::coherence::Watches;
use super::creator::{Creator, Server};
use super::host::{Host, Inode};
use super::mounts::Mounts;
use super::nodes::stale;
use super::resolve::Pinned;
use super::session::{OPEN_FLAGS, Session};
use super::{Limits, TRUST, component, errno};
use crate::error::os_result;

/// So that one request cannot hold a thread for long. Callers expect short copies.
pub const MAX_COPY: u64 = 64 << 20;

#[derive(Clone)]
pub struct Requests {
    pub session: Arc<Session>,
    pub mounts: Arc<Mounts>,
    server: Server,
    /// Its look-ups are those that go with a directory's listing.
    is_for_listings: bool,
    /// The guest has chosen this for the node that it makes.
    number: Option<u64>,
}

impl Requests {
    pub fn new(host: Arc<Host>, mounts: Mounts, watches: Arc<Watches>, limits: Limits) -> Self {
        Self {
            session: Arc::new(Session::new(host, watches, limits)),
            mounts: mounts.into(),
            server: Server::current(),
            is_for_listings: false,
            number: None,
        }
    }

    pub fn for_listings(&self) -> Self {
        Self {
            is_for_listings: true,
            ..self.clone()
        }
    }

    pub fn numbering(&self, number: Option<u64>) -> Self {
        Self {
            number,
            ..self.clone()
        }
    }

    /// Looks a name up. If it still leads to the same live node, that takes no new descriptor.
    pub fn find(&self, parent: u64, name: &CStr) -> io::Result<Entry> {
        component(name)?;
        if let Some(file) = self.known(parent, name)
            && let Some(attr) = self.resolve(parent)?.attr_of(name, &file)
        {
            return self.hand_out(&file, attr);
        }
        self.entry(parent, name, |_| Ok(()))
    }

    /// The same for a name that is no mount point, and that the guest only keeps for later. It
    /// will hear by then if the name has changed, so the host need not walk a path.
    pub fn find_ahead(&self, parent: u64, name: &CStr) -> io::Result<Entry> {
        match self.known(parent, name) {
            Some(file) if self.session.keeps_name(parent, &file) => {
                self.hand_out(&file, file.attr()?)
            }
            _ => self.find(parent, name),
        }
    }

    fn known(&self, parent: u64, name: &CStr) -> Option<Pinned<'_>> {
        let node = self.session.tables().nodes.live_child(parent, name)?;
        self.resolve(node).ok()
    }

    fn hand_out(&self, file: &Pinned, attr: Attr) -> io::Result<Entry> {
        let mut tables = self.session.tables();
        let node = tables.nodes.get(file.id)?;
        node.count_lookup();
        node.tell(&attr);
        Ok(entry(file.id, attr, TRUST))
    }

    fn resolve(&self, node: u64) -> io::Result<Pinned<'_>> {
        self.session.resolve(node)
    }

    /// Answers with the entry for `name` in `parent`, once `make` has run.
    fn entry(
        &self,
        parent: u64,
        name: &CStr,
        make: impl FnOnce(&Inode) -> io::Result<()>,
    ) -> io::Result<Entry> {
        component(name)?;
        let directory = self.resolve(parent)?;
        make(&directory)?;
        let (inode, attr) = self.session.host.lookup(&directory, name)?;
        let nodes = &mut self.session.tables().nodes;
        let id = nodes.enter(self.number, parent, Some(name), inode, &attr)?;
        Ok(entry(id, attr, TRUST))
    }

    fn make(
        &self,
        creator: Creator,
        parent: u64,
        name: &CStr,
        make: impl FnOnce(&Inode) -> rustix::io::Result<()>,
    ) -> io::Result<Entry> {
        self.entry(parent, name, |dir| {
            self.server.act_as(&creator, || Ok(make(dir)?))
        })
    }

    /// Makes a regular file, and returns its entry and a handle. It may have no name.
    pub fn create_file(
        &self,
        creator: Creator,
        parent: u64,
        name: Option<&CStr>,
        mode: u32,
        flags: u32,
    ) -> io::Result<(Entry, u64)> {
        name.map(component).transpose()?;
        self.session.check_room()?;
        let (directory, flags) = (self.resolve(parent)?, flags & OPEN_FLAGS);
        let file = self.server.act_as(&creator, || {
            let flags = OFlags::from_bits_retain(flags);
            self.session
                .host
                .create(&directory, name, flags, Mode::from_raw_mode(mode))
        })?;
        let ((inode, attr), file) = (self.session.host.hold(&file)?, Arc::new(file));
        let mut tables = self.session.tables();
        let id = tables
            .nodes
            .enter(self.number, parent, name, inode, &attr)?;
        Ok((entry(id, attr, TRUST), tables.adopt(id, &file, flags)?))
    }

    fn remove(&self, parent: u64, name: &CStr, flags: AtFlags) -> io::Result<()> {
        component(name)?;
        fs::unlinkat(&self.resolve(parent)?.fd, name, flags)?;
        self.session.tables().nodes.unlink(parent, name);
        Ok(())
    }

    fn tell(&self, file: &Pinned, node: u64) -> io::Result<(Attr, Duration)> {
        let attr = file.attr()?;
        self.session.tables().nodes.get(node)?.tell(&attr);
        Ok((attr, TRUST))
    }
}

fn entry(inode: u64, attr: Attr, trust: Duration) -> Entry {
    Entry {
        inode,
        generation: 0,
        attr,
        attr_timeout: trust,
        entry_timeout: trust,
    }
}

/// virtiofsd panics on an offset that does not fit an `off_t`.
fn check_range(offset: u64, size: u32) -> io::Result<()> {
    match offset.checked_add(size.into()).map(i64::try_from) {
        Some(Ok(_)) => Ok(()),
        _ => Err(errno(libc::EINVAL)),
    }
}

type Opened = io::Result<(Option<u64>, OpenOptions)>;

impl FileSystem for Requests {
    type Inode = u64;
    type Handle = u64;
    type DirIter = ReadDir<Vec<u8>>;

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
            return Ok(entry(0, Attr::default(), Duration::ZERO));
        }
        let found = self.find(parent, name);
        if found.is_err() {
            self.session.tables().end_retry(ctx);
        }
        found
    }

    fn forget(&self, _: Context, node: u64, count: u64) {
        self.session.tables().nodes.forget(node, count);
    }

    fn getattr(&self, _: Context, node: u64, _: Option<u64>) -> io::Result<(Attr, Duration)> {
        self.tell(&self.resolve(node)?, node)
    }

    fn setattr(
        &self,
        _: Context,
        node: u64,
        attr: SetattrIn,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> io::Result<(Attr, Duration)> {
        let session = &self.session;
        let handle = handle.map(|handle| session.handle(handle)).transpose()?;
        let inode = self.resolve(node)?;
        if valid.contains(SetattrValid::SIZE | SetattrValid::KILL_SUIDGID) {
            session.drop_privileges(node)?;
        }
        let file = handle.as_ref().map(|handle| &*handle.file);
        self.session.host.change(&inode, file, &attr, valid)?;
        self.tell(&inode, node)
    }

    fn readlink(&self, _: Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.resolve(node)?.fd, c"", Vec::new())?.into_bytes())
    }

    fn symlink(
        &self,
        ctx: Context,
        target: &CStr,
        parent: u64,
        name: &CStr,
        more: Extensions,
    ) -> io::Result<Entry> {
        self.make(Creator::new(ctx, 0, more), parent, name, |dir| {
            fs::symlinkat(target, &dir.fd, name)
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
        let kind = FileType::from_raw_mode(mode);
        if !matches!(
            kind,
            FileType::RegularFile | FileType::Fifo | FileType::Socket
        ) {
            return Err(errno(libc::EPERM));
        }
        self.make(Creator::new(ctx, umask, more), parent, name, |dir| {
            fs::mknodat(&dir.fd, name, kind, Mode::from_raw_mode(mode), 0)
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
        self.make(Creator::new(ctx, umask, more), parent, name, |dir| {
            fs::mkdirat(&dir.fd, name, Mode::from_raw_mode(mode))
        })
    }

    fn unlink(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        self.remove(parent, name, AtFlags::empty())
    }

    fn rmdir(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        self.remove(parent, name, AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        _: Context,
        from: u64,
        old: &CStr,
        to: u64,
        new: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        component(old).and(component(new))?;
        let flags = RenameFlags::from_bits_retain(flags);
        // A whiteout is a device node.
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(errno(libc::EINVAL));
        }
        let (source, target) = (self.resolve(from)?, self.resolve(to)?);
        fs::renameat_with(&source.fd, old, &target.fd, new, flags)?;
        let nodes = &mut self.session.tables().nodes;
        nodes.rename(
            (from, old),
            (to, new),
            flags.contains(RenameFlags::EXCHANGE),
        );
        Ok(())
    }

    fn link(&self, _: Context, node: u64, parent: u64, name: &CStr) -> io::Result<Entry> {
        let file = self.resolve(node)?;
        if matches!(file.kind, FileType::CharacterDevice | FileType::BlockDevice) {
            return Err(errno(libc::EPERM));
        }
        let (from, old) = self.session.host.path_of(&file);
        self.entry(parent, name, |dir| {
            Ok(fs::linkat(
                from,
                old,
                &dir.fd,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        })
    }

    fn open(&self, ctx: Context, node: u64, unprivileged: bool, flags: u32) -> Opened {
        let session = &self.session;
        if unprivileged {
            session.drop_privileges(node)?;
        }
        let flags = flags & (OPEN_FLAGS | libc::O_APPEND as u32);
        let (handle, options) = session.open_fresh(ctx, node, flags)?;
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
        let (creator, may_exist) = (
            Creator::new(ctx, umask, more),
            flags as i32 & libc::O_EXCL == 0,
        );
        match self.create_file(creator, parent, Some(name), mode, flags) {
            Ok((entry, handle)) => Ok((entry, Some(handle), OpenOptions::empty())),
            // The host has just made it. The guest must check its permissions.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && may_exist => {
                self.session.tables().expect_retry(ctx);
                Err(stale())
            }
            Err(error) => Err(error),
        }
    }

    fn read<W: ZeroCopyWriter>(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mut sink: W,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        let file = self.session.handle(handle)?.file;
        // Read-ahead asks for whole pages, even at the very end of the range.
        let size = (i64::MAX as u64).saturating_sub(offset).min(size.into()) as u32;
        check_range(offset, size)?;
        sink.read_from_file_at(&file, size as usize, offset, None)
    }

    fn write<R: ZeroCopyReader>(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mut source: R,
        size: u32,
        offset: u64,
        _: Option<u64>,
        delayed: bool,
        unprivileged: bool,
        flags: u32,
    ) -> io::Result<usize> {
        check_range(offset, size)?;
        let handle = self.session.for_writing(handle)?;
        if unprivileged {
            self.session.drop_privileges(handle.node)?;
        }
        // Only the host knows where the end is. A page that was written back has its place.
        let appends = flags as i32 & libc::O_APPEND != 0 && !delayed;
        let mut write = || source.write_to_file_at(&handle.file, size as usize, offset, None);
        match appends {
            true => crate::virtio::buffers::appending(&*handle.file, write),
            false => handle.file.allow_overwriting().and_then(|()| write()),
        }
    }

    fn flush(&self, _: Context, _: u64, handle: u64, _: u64) -> io::Result<()> {
        self.session.handle(handle)?.file.flush()
    }

    fn fsync(&self, _: Context, _: u64, data_only: bool, handle: u64) -> io::Result<()> {
        let file = self.session.handle(handle)?.file;
        match data_only {
            true => file.sync_data(),
            false => file.sync_all(),
        }
    }

    fn fallocate(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let file = self.session.for_writing(handle)?.file;
        let mode = FallocateFlags::from_bits_retain(mode);
        Ok(fs::fallocate(&*file, mode, offset, length)?)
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

    fn statfs(&self, _: Context, node: u64) -> io::Result<libc::statvfs64> {
        let inode = self.resolve(node)?;
        // SAFETY: the structure holds only numbers, and the call fills it.
        unsafe {
            let mut status = std::mem::zeroed();
            os_result(libc::fstatvfs64(inode.fd.as_raw_fd(), &mut status)).map(|_| status)
        }
    }

    fn setxattr(
        &self,
        _: Context,
        node: u64,
        name: &CStr,
        value: &[u8],
        flags: u32,
        more: SetxattrFlags,
    ) -> io::Result<()> {
        let inode = self.resolve(node)?;
        self.session.host.set_xattr(&inode, name, value, flags)?;
        // The host's kernel leaves that, as the server has CAP_FSETID.
        if more.contains(SetxattrFlags::SETXATTR_ACL_KILL_SGID)
            && name == c"system.posix_acl_access"
            && let mode = inode.attr()?.mode
            && mode & libc::S_ISGID != 0
        {
            self.session.host.chmod(&inode, mode & !libc::S_ISGID)?;
        }
        Ok(())
    }

    fn getxattr(&self, _: Context, node: u64, name: &CStr, size: u32) -> io::Result<GetxattrReply> {
        let inode = self.resolve(node)?;
        Ok(match self.session.host.get_xattr(&inode, name, size)? {
            Sized::Length(len) => GetxattrReply::Count(len),
            Sized::Bytes(value) => GetxattrReply::Value(value),
        })
    }

    fn listxattr(&self, _: Context, node: u64, size: u32) -> io::Result<ListxattrReply> {
        let inode = self.resolve(node)?;
        Ok(match self.session.host.list_xattrs(&inode, size)? {
            Sized::Length(len) => ListxattrReply::Count(len),
            Sized::Bytes(names) => ListxattrReply::Names(names),
        })
    }

    fn removexattr(&self, _: Context, node: u64, name: &CStr) -> io::Result<()> {
        self.session.host.remove_xattr(&*self.resolve(node)?, name)
    }

    fn opendir(&self, _: Context, node: u64, _: u32) -> Opened {
        let handle = self.session.open(node, libc::O_DIRECTORY as u32)?;
        Ok((Some(handle), OpenOptions::empty()))
    }

    fn readdir(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        size: u32,
        offset: u64,
    ) -> io::Result<Self::DirIter> {
        let dir = self.session.handle(handle)?.file;
        ReadDir::new(&**dir, offset, vec![0; size as usize])
    }

    fn fsyncdir(&self, ctx: Context, node: u64, data_only: bool, handle: u64) -> io::Result<()> {
        self.fsync(ctx, node, data_only, handle)
    }

    fn releasedir(&self, _: Context, _: u64, _: u32, handle: u64) -> io::Result<()> {
        self.session.release(handle)
    }

    fn lseek(&self, _: Context, _: u64, handle: u64, offset: u64, whence: u32) -> io::Result<u64> {
        let file = self.session.handle(handle)?.file;
        // SAFETY: lseek takes no pointer.
        let found = unsafe { libc::lseek(file.as_raw_fd(), offset as i64, whence as i32) };
        os_result(found).map(|offset| offset as u64)
    }

    fn copyfilerange(
        &self,
        _: Context,
        _: u64,
        source: u64,
        mut from: u64,
        _: u64,
        sink: u64,
        mut to: u64,
        length: u64,
        _: u64,
    ) -> io::Result<usize> {
        let source = self.session.handle(source)?.file;
        let sink = self.session.for_writing(sink)?.file;
        sink.allow_overwriting()?;
        let (from, to, length) = (Some(&mut from), Some(&mut to), length.min(MAX_COPY));
        Ok(fs::copy_file_range(
            &*source,
            from,
            &*sink,
            to,
            length as usize,
        )?)
    }

    fn syncfs(&self, _: Context, node: u64) -> io::Result<()> {
        let inode = self.resolve(node)?;
        Ok(fs::syncfs(self.session.host.open(&inode, OFlags::RDONLY)?)?)
    }
}
