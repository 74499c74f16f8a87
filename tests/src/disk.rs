//! A directory on ext4, XFS or a tmpfs, whatever the machine's own file systems are.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Run, scratch, sh};

pub struct LoopMount {
    point: PathBuf,
    _dir: TempDir,
}

impl LoopMount {
    /// Of 256 MiB. Nothing of its set-up is left to the background.
    pub fn ext4() -> Self {
        Self::make(
            256,
            "mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0",
        )
    }

    /// It has reflinks.
    pub fn xfs() -> Self {
        Self::make(300, "mkfs.xfs -q")
    }

    fn make(mib: u32, mkfs: &str) -> Self {
        let dir = scratch();
        let script = format!(
            "truncate --size={mib}M image && mkdir mount && {mkfs} image && mount -o loop image mount"
        );
        sh(&script).current_dir(&dir).run().ok();
        Self {
            point: dir.path().join("mount"),
            _dir: dir,
        }
    }

    pub fn path(&self) -> &Path {
        &self.point
    }

    /// From now on, whatever is not cached gives an I/O error.
    pub fn fail(&self) {
        // Linux 6.1 does not check the end of a device that is empty, and reads zeros.
        let script = r#"truncate -s 4K ../image && losetup -c "$(findmnt -no SOURCE .)""#;
        sh(script).current_dir(&self.point).run().ok();
    }
}

impl Drop for LoopMount {
    fn drop(&mut self) {
        unmount(&self.point);
    }
}

pub struct Tmpfs<'a>(&'a Path);

impl<'a> Tmpfs<'a> {
    pub fn mount(place: &'a Path, size: &str) -> Self {
        let mut mount = sh(r#"mount -t tmpfs -o "size=$2" none "$1""#);
        mount.arg(place).arg(size).run().ok();
        Self(place)
    }

    /// Its older relative, which the file server does not know to be local.
    pub fn ramfs(place: &'a Path) -> Self {
        sh(r#"mount -t ramfs none "$1""#).arg(place).run().ok();
        Self(place)
    }

    /// Shows a directory of one in another place too.
    pub fn bind(dir: &Path, place: &'a Path) -> Self {
        let mut mount = sh(r#"mount --bind "$1" "$2""#);
        mount.arg(dir).arg(place).run().ok();
        Self(place)
    }
}

impl Drop for Tmpfs<'_> {
    fn drop(&mut self) {
        unmount(self.0);
    }
}

fn unmount(point: &Path) {
    // A panic here would hide the test's own.
    let _ = sh(r#"umount --lazy "$1""#).arg(point).run();
}
