//! Watches the files that the guest keeps open, so that it can open them again without asking.
//!
//! This is dnotify, on each file's directory. inotify and fanotify allow a user only 128 instances,
//! which a host full of containers would use up.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, OFlags, StatxAttributes, StatxFlags, fstatfs, statx};

use super::changes::Changes;
use super::host::{Descriptor, Host, Inode};
use crate::error::os_result;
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
    host: Arc<Host>,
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
    descriptions: [Descriptor; 2],
    audience: Option<[libc::pid_t; 2]>,
    files: usize,
}

impl Watches {
    pub fn new(host: Arc<Host>, changes: Arc<Changes>, max_files: usize) -> Self {
        Self {
            host,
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
    pub fn add(&self, handle: u64, file: &Descriptor, node: u64, inode: &Inode) -> Option<()> {
        let has_room = lock(&self.table).files.len() < self.max_files;
        (has_room && has_one_way_in(file)).then_some(())?;
        let mut table = lock(&self.table);
        if !table.dirs.contains_key(&node) {
            drop(table);
            let open = || self.host.open(inode, OFlags::DIRECTORY).ok();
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
}

/// A change by way of another hard link, the source of a bind mount or another machine is not
/// reported to the file's directory.
fn has_one_way_in(file: &Descriptor) -> bool {
    let is_alone = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::NLINK).is_ok_and(|status| {
        let known_absent = status.stx_attributes_mask - status.stx_attributes;
        status.stx_nlink == 1 && known_absent.contains(StatxAttributes::MOUNT_ROOT)
    });
    is_alone && fstatfs(file).is_ok_and(|system| LOCAL.contains(&system.f_type))
}

impl WatchedDir {
    fn arm(&mut self, audience: [libc::pid_t; 2]) -> io::Result<()> {
        for (description, thread) in self.descriptions.iter().zip(audience) {
            let fd = description.as_raw_fd();
            if self.audience != Some(audience) {
                let owner = [F_OWNER_TID, thread];
                // SAFETY: the two numbers are a struct f_owner_ex.
                os_result(unsafe { libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()) })?;
            }
            // SAFETY: F_NOTIFY takes a number.
            os_result(unsafe { libc::fcntl(fd, libc::F_NOTIFY, ANY_CHANGE) })?;
        }
        self.audience = Some(audience);
        Ok(())
    }
}
