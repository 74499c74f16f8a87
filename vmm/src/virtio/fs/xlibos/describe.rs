//! Tells the guest of a file: its attributes, and how far it may rely on them.

use std::io;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{FileType, fstatfs};
use virtiofsd::fuse::{ATTR_SUBMOUNT, Attr};
use virtiofsd::soft_idmap::Id;

use super::stand_ins::is_device;
use super::wire::{self, ask, is};
use super::{Call, Server};
use crate::virtio::fs::TRUST;
use crate::virtio::fs::attributes::Sized;
use crate::virtio::fs::freshness::SETTLING;
use crate::virtio::fs::host::Descriptor;
use crate::virtio::fs::nodes::{FileSystem, Sharing};
use crate::virtio::fs::resolve::Pinned;

/// Stores through a mapping on the host raise no event until it is closed. So a file is trusted for
/// as long as it has been at rest, and no longer than this.
const LONGEST_TRUST: Duration = Duration::from_secs(60);

/// File systems that only this host's kernel changes.
const LOCAL: [libc::c_long; 9] = [
    libc::OVERLAYFS_SUPER_MAGIC,
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    0x2fc1_2fc1, // ZFS
    0xe0f5_e1e2, // EROFS
    0x7371_7368, // SquashFS
];

const PRIVILEGES: [&[u8]; 3] = [
    b"security.capability",
    b"system.posix_acl_access",
    b"system.posix_acl_default",
];

impl Server {
    pub(super) fn file_system_of(&self, file: &Pinned) -> io::Result<FileSystem> {
        let session = &self.requests.session;
        if let Some(known) = session.tables().nodes.file_system_of(file.id) {
            return Ok(known);
        }
        let kind = fstatfs(&file.fd)?.f_type;
        let is_in_top_mount = || {
            let top = session.tables().nodes.top_of(file.id);
            let top = top.and_then(|top| session.resolve(top).ok());
            top.is_some_and(|top| top.identity.is_beside(&file.identity) && top.is_mount_root)
        };
        let sharing = match kind {
            // The root that an engine has made for one container.
            libc::OVERLAYFS_SUPER_MAGIC if is_in_top_mount() => Sharing::Private,
            _ if LOCAL.contains(&kind) => Sharing::Local,
            _ => Sharing::Remote,
        };
        let probe = || session.host.get_xattr(file, c"user.runxc.probe", 0);
        let found = FileSystem {
            sharing,
            refuses_user_xattrs: sharing != Sharing::Remote
                && probe().is_err_and(|error| is_unsupported(&error)),
        };
        session.tables().nodes.get(file.id)?.file_system = Some(found);
        Ok(found)
    }

    /// Says whether a watch has begun only now. A new file's writer, `open`, is quicker to find in
    /// /proc than its node's descriptor, because writers reuse one number.
    pub(super) fn watch(
        &self,
        file: &Pinned,
        open: Option<&Descriptor>,
        is_new: bool,
    ) -> io::Result<bool> {
        let watches = &self.coherence.watches;
        if watches.inotify.is_none() || self.file_system_of(file)?.sharing == Sharing::Remote {
            return Ok(false);
        }
        let path = (self.requests.session.host).relative_path_of(open.unwrap_or(&file.fd))?;
        let is_directory = file.kind == FileType::Directory;
        Ok((watches.add(file.id, path.as_c_str(), is_directory, is_new)).is_some())
    }

    pub(super) fn subscribe(&self, node: u64) -> io::Result<()> {
        let (session, watches) = (&self.requests.session, &self.coherence.watches);
        let file = session.resolve(node)?;
        // Where the host's changes cannot be heard, the guest's own still raise events.
        if watches.status(node).is_none() && !self.watch(&file, None, false)? {
            return Ok(());
        }
        let path = session.host.relative_path_of(&file.fd)?;
        Ok(watches.subscribe(node, path.as_c_str())?)
    }
}

impl Call<'_, '_> {
    fn xattr_flags(&self, file: &Pinned, file_system: FileSystem) -> u32 {
        const ROOM: u32 = 512;
        let listed = match &self.made {
            Some(open) => open.list_xattrs(ROOM),
            None => self.session.host.list_xattrs(file, ROOM),
        };
        let names = match listed {
            Ok(Sized::Bytes(names)) => names,
            Err(error) if is_unsupported(&error) => return is::XATTRS_KNOWN | is::PLAIN,
            _ => return is::XATTRS_KNOWN,
        };
        let mut each = names.split(|&byte| byte == 0);
        let is_plain = !each.any(|name| PRIVILEGES.contains(&name));
        // For a bare file the guest answers ENODATA by itself.
        let is_bare = names.is_empty() && !file_system.refuses_user_xattrs;
        is::XATTRS_KNOWN | flag(is::PLAIN, is_plain) | flag(is::BARE, is_bare)
    }

    pub(super) fn getattr(&mut self) -> io::Result<()> {
        let node = self.request.node;
        let describe = || {
            let file = self.session.resolve(node)?;
            let attr = self.session.verify(&file)?;
            self.describe(&file, attr.map_or_else(|| file.attr(), Ok)?, false)
        };
        let described = self.glance_at_node().map_or_else(describe, Ok);
        self.reply.attr = described.inspect_err(|_| {
            self.reply.attr.late_error = self.server.failures.take(node);
        })?;
        if self.request.has(ask::REFERENCE) {
            self.session.tables().nodes.get(node)?.count_lookup();
        }
        Ok(())
    }

    /// `attr` was read during this request.
    pub(super) fn describe(
        &self,
        file: &Pinned,
        mut attr: Attr,
        is_new: bool,
    ) -> io::Result<wire::Attr> {
        let (server, watches) = (self.server, &self.server.coherence.watches);
        let is_mount = attr.flags & ATTR_SUBMOUNT != 0;
        let file_system = server.file_system_of(file)?;
        let (sharing, mut status) = (file_system.sharing, watches.status(file.id));
        if status.is_none() && server.watch(file, self.made.as_deref(), is_new)? {
            (attr, status) = (file.attr()?, watches.status(file.id));
        }
        if status.is_none() && file.kind.is_file() {
            watches.suspect(file.id);
        }
        if !is_new || is_device(self.request.mode) {
            self.session.host.show_device(file, &mut attr);
        }
        let lease = match status {
            Some(status) if !status.is_contended => match (sharing, file.kind) {
                (Sharing::Private, _) => u32::MAX.into(),
                (_, FileType::RegularFile) if !status.is_the_guests => {
                    let at_rest = now().saturating_sub(attr.mtime);
                    at_rest.clamp(TRUST.as_secs(), LONGEST_TRUST.as_secs())
                }
                _ => LONGEST_TRUST.as_secs(),
            },
            _ => TRUST.as_secs(),
        };
        // One whose name is not known could not be found again.
        let can_be_found = || attr.nlink == 0 || self.session.tables().nodes.has_place(file.id);
        // The room on a file that is a mount of its own is not that of its directory.
        let is_queueable = status.is_some_and(|status| !status.is_contended)
            && !file.is_fixed
            && (file.kind == FileType::Directory || !file.is_mount_root)
            && can_be_found();
        let xattrs = (self.request.has(ask::WITH_XATTRS) || is_new)
            .then(|| self.xattr_flags(file, file_system));
        let flags = flag(is::MOUNT, is_mount)
            | flag(is::LOCAL, sharing != Sharing::Remote)
            | flag(is::WATCHED, status.is_some())
            | flag(is::QUEUEABLE, is_queueable)
            | flag(is::PRIVATE, sharing == Sharing::Private)
            | flag(is::RECENT, is_recent(&attr))
            | xattrs.unwrap_or(0);
        Ok(wire::Attr {
            quiet_since: status.map_or(u64::MAX, |status| status.quiet_since),
            flags,
            lease: lease as u32,
            ..self.plain_description(file.id, &attr, file.birth())
        })
    }

    /// With nothing that the guest may rely on.
    pub(super) fn plain_description(&self, node: u64, attr: &Attr, birth: u64) -> wire::Attr {
        wire::Attr {
            node,
            ino: attr.ino,
            size: attr.size,
            blocks: attr.blocks,
            seconds: [attr.atime, attr.mtime, attr.ctime],
            nanoseconds: [attr.atimensec, attr.mtimensec, attr.ctimensec],
            mode: attr.mode,
            nlink: attr.nlink,
            uid: attr.uid.into_inner(),
            gid: attr.gid.into_inner(),
            rdev: attr.rdev,
            blksize: attr.blksize,
            late_error: self.server.failures.take(node),
            birth,
            ..wire::Attr::default()
        }
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EOPNOTSUPP)
}

pub fn flag(flag: u32, is_set: bool) -> u32 {
    if is_set { flag } else { 0 }
}

pub fn is_recent(attr: &Attr) -> bool {
    now().saturating_sub(SETTLING.as_secs()) < attr.ctime
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
