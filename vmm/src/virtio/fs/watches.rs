//! Watches the files that the guest keeps open, so that it can open them again without asking.
//!
//! This is dnotify, on each file's folder. inotify and fanotify allow a user only 128 instances,
//! which a host full of containers would use up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{io, mem};

use virtiofsd::passthrough::PassthroughFs;

use super::changes::Changes;
use super::descriptor::{Description, with_descriptor};
use super::session::Handle;
use crate::seccomp::F_SETOWN_EX;

const F_OWNER_TID: i32 = 0;
/// DN_MODIFY, DN_CREATE, DN_DELETE, DN_RENAME and DN_ATTRIB. The first event ends the watch.
const ANY_CHANGE: i32 = 0x3e;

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

pub struct Watches {
    backend: Arc<PassthroughFs>,
    pub changes: Arc<Changes>,
    /// By node.
    folders: BTreeMap<u64, Folder>,
    /// The folder of each watched handle.
    files: BTreeMap<u64, u64>,
    max_files: usize,
}

struct Folder {
    /// A descriptor signals only one thread.
    descriptions: [Description; 2],
    files: usize,
}

impl Watches {
    pub fn new(backend: Arc<PassthroughFs>, changes: Arc<Changes>, max_files: usize) -> Self {
        Self {
            backend,
            changes,
            folders: BTreeMap::new(),
            files: BTreeMap::new(),
            max_files,
        }
    }

    pub fn clear(&mut self) {
        self.changes.stop_counting();
        self.folders.clear();
        self.files.clear();
    }

    /// Has the next change to `file`, or to anything else in its folder, counted. `None` if a
    /// change might be missed.
    pub fn add(&mut self, handle: u64, file: Handle, node: u64, inode: u64) -> Option<()> {
        (self.files.len() < self.max_files && self.has_one_way_in(file)).then_some(())?;
        if !self.folders.contains_key(&node) {
            let [first, second] = self.changes.audience()?;
            let descriptions = [self.open(inode, first)?, self.open(inode, second)?];
            let files = 0;
            self.folders.insert(
                node,
                Folder {
                    descriptions,
                    files,
                },
            );
        }
        let folder = self.folders.get_mut(&node)?;
        folder.files += 1;
        self.files.insert(handle, node);
        // SAFETY: F_NOTIFY takes a number.
        let arm = |fd| unsafe { libc::fcntl(fd, libc::F_NOTIFY, ANY_CHANGE) };
        let armed: io::Result<()> = folder.descriptions.iter().try_for_each(|one| one.call(arm));
        armed.inspect_err(|_| self.remove(handle)).ok()
    }

    pub fn remove(&mut self, handle: u64) {
        if let Some(node) = self.files.remove(&handle)
            && let Some(folder) = self.folders.get_mut(&node)
        {
            folder.files -= 1;
            if folder.files == 0 {
                self.folders.remove(&node);
            }
        }
    }

    fn open(&self, inode: u64, thread: libc::pid_t) -> Option<Description> {
        let folder = Description::open(&self.backend, inode, libc::O_DIRECTORY).ok()?;
        let owner = [F_OWNER_TID, thread];
        // SAFETY: the two numbers are a struct f_owner_ex.
        let direct = |fd| unsafe { libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()) };
        folder.call(direct).ok().map(|()| folder)
    }

    /// A change by way of another hard link, the source of a bind mount or another machine is not
    /// reported to this folder.
    fn has_one_way_in(&self, file: Handle) -> bool {
        const MOUNT_ROOT: u64 = libc::STATX_ATTR_MOUNT_ROOT as u64;
        // SAFETY: both hold only numbers.
        let (mut status, mut system): (libc::statx, libc::statfs) = unsafe { mem::zeroed() };
        // SAFETY: each call fills the struct that it is given.
        let inspect = |fd| unsafe {
            let (flags, mask) = (libc::AT_EMPTY_PATH, libc::STATX_NLINK);
            libc::statx(fd, c"".as_ptr(), flags, mask, &mut status) | libc::fstatfs(fd, &mut system)
        };
        with_descriptor(&self.backend, file.inode, file.inner, inspect).is_ok()
            && status.stx_nlink == 1
            && status.stx_attributes_mask & !status.stx_attributes & MOUNT_ROOT != 0
            && LOCAL.contains(&system.f_type)
    }
}
