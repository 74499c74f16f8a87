//! Finds the places whose files are in the host's memory: on a tmpfs, or on an overlay whose upper
//! layer is.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};

use crate::mount::{Entry, table};

pub fn is_tmpfs(place: &Path) -> bool {
    statfs(place).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC)
}

/// Reads the mount table at most once, because a busy node has thousands of mounts.
#[derive(Default)]
pub struct Finder(OnceCell<Vec<Entry>>);

impl Finder {
    pub fn is_in_memory(&self, dir: &Path) -> bool {
        match statfs(dir).map(|it| it.f_type) {
            Ok(libc::OVERLAYFS_SUPER_MAGIC) => {
                let found = statx(CWD, dir, AtFlags::empty(), StatxFlags::MNT_ID);
                let is_it = |mount: &&Entry| found.is_ok_and(|it| it.stx_mnt_id == mount.id);
                self.mounts().find(is_it).is_some_and(writes_to_memory)
            }
            other => other == Ok(libc::TMPFS_MAGIC),
        }
    }

    /// Whether such a directory is mounted beneath `place`.
    pub fn has_one_below(&self, place: &Path) -> bool {
        let has_one = |dir: PathBuf| {
            let is_below = |it: &&Entry| it.point != dir && it.point.starts_with(&dir);
            (self.mounts().filter(is_below)).any(|it| writes_to_memory(it) && it.point.is_dir())
        };
        place.is_dir() && place.canonicalize().is_ok_and(has_one)
    }

    fn mounts(&self) -> impl Iterator<Item = &Entry> {
        self.0.get_or_init(|| table().unwrap_or_default()).iter()
    }
}

/// The table gives the type, because statfs of a submount could wait for a server.
fn writes_to_memory(mount: &Entry) -> bool {
    match &*mount.fs_type {
        "tmpfs" => mount.fs_options.split(',').next() == Some("rw"),
        "overlay" => mount.upper_layer().is_some_and(|dir| is_tmpfs(&dir)),
        _ => false,
    }
}
