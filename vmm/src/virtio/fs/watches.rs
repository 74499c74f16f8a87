//! Watches the files that the guest keeps open, so that it can open them again without asking.
//!
//! This is dnotify, on each file's directory. inotify and fanotify allow a user only 128 instances,
//! which a host full of containers would use up.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{io, mem};

use virtiofsd::passthrough::PassthroughFs;

use super::changes::Changes;
use super::descriptor::{Description, with_descriptor};
use super::session::Handle;
use crate::seccomp::F_SETOWN_EX;
use crate::sync::lock;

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
    table: Mutex<Table>,
    max_files: usize,
}

#[derive(Default)]
struct Table {
    /// By node.
    dirs: BTreeMap<u64, WatchedDir>,
    /// The directory of each watched handle.
    files: BTreeMap<u64, u64>,
}

struct WatchedDir {
    /// A descriptor signals only one thread.
    descriptions: [Description; 2],
    audience: Option<[libc::pid_t; 2]>,
    files: usize,
}

impl Watches {
    pub fn new(backend: Arc<PassthroughFs>, changes: Arc<Changes>, max_files: usize) -> Self {
        Self {
            backend,
            changes,
            table: Mutex::default(),
            max_files,
        }
    }

    pub fn clear(&self) {
        self.changes.stop_counting();
        *lock(&self.table) = Table::default();
    }

    /// Has the next change to `file`, or to anything else in its directory, counted. `None` if a
    /// change might be missed, and then the caller must [`remove`](Self::remove) the handle.
    pub fn add(&self, handle: u64, file: Handle, node: u64, inode: u64) -> Option<()> {
        let has_room = lock(&self.table).files.len() < self.max_files;
        (has_room && self.has_one_way_in(file)).then_some(())?;
        let mut table = lock(&self.table);
        if !table.dirs.contains_key(&node) {
            drop(table);
            let open = || Description::open(&self.backend, inode, libc::O_DIRECTORY).ok();
            let dir = WatchedDir {
                descriptions: [open()?, open()?],
                audience: None,
                files: 0,
            };
            table = lock(&self.table);
            table.dirs.entry(node).or_insert(dir);
        }
        table.files.insert(handle, node);
        let dir = table.dirs.get_mut(&node)?;
        dir.files += 1;
        dir.arm(self.changes.audience()?).ok()
    }

    pub fn remove(&self, handle: u64) {
        let table = &mut *lock(&self.table);
        if let Some(node) = table.files.remove(&handle)
            && let Some(dir) = table.dirs.get_mut(&node)
        {
            dir.files -= 1;
            if dir.files == 0 {
                table.dirs.remove(&node);
            }
        }
    }

    /// A change by way of another hard link, the source of a bind mount or another machine is not
    /// reported to this directory.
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

impl WatchedDir {
    fn arm(&mut self, audience: [libc::pid_t; 2]) -> io::Result<()> {
        for (description, thread) in self.descriptions.iter().zip(audience) {
            if self.audience != Some(audience) {
                let owner = [F_OWNER_TID, thread];
                // SAFETY: the two numbers are a struct f_owner_ex.
                description.call(|fd| unsafe { libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()) })?;
            }
            // SAFETY: F_NOTIFY takes a number.
            description.call(|fd| unsafe { libc::fcntl(fd, libc::F_NOTIFY, ANY_CHANGE) })?;
        }
        self.audience = Some(audience);
        Ok(())
    }
}
