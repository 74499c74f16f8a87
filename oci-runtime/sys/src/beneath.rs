//! Paths in a tree whose content is hostile. The kernel resolves each one as if the tree were
//! the root, so neither a link nor a concurrent rename leads out of it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

const MAX_LINKS: u32 = 40;
/// The kernel gives up on `..` whenever anything on the machine is renamed or mounted meanwhile.
const MAX_RETRIES: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Directory,
    File,
}

impl Kind {
    pub fn of(fd: impl AsFd) -> Result<Self> {
        Ok(match FileType::from_raw_mode(fs::fstat(fd)?.st_mode) {
            FileType::Directory => Self::Directory,
            _ => Self::File,
        })
    }
}

/// Returns an `O_PATH` descriptor, so that a device or a FIFO is never opened.
pub fn open(root: BorrowedFd, path: &Path) -> Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let (path, flags) = (Path::new("/").join(path), OFlags::PATH | OFlags::CLOEXEC);
    (0..MAX_RETRIES)
        .map(|_| fs::openat2(root, &path, flags, Mode::empty(), resolve))
        .find(|result| !matches!(result, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

/// Like [`open`], but first makes what is missing, also at the end of a dangling link.
pub fn create(root: BorrowedFd, path: &Path, kind: Kind) -> Result<OwnedFd> {
    create_within(root, path, kind, &mut { MAX_LINKS })
}

fn create_within(root: BorrowedFd, path: &Path, kind: Kind, links: &mut u32) -> Result<OwnedFd> {
    match open(root, path) {
        Err(Errno::NOENT) => {}
        found => return found,
    }
    let parent = path.parent().ok_or(Errno::NOENT)?;
    let dir = create_within(root, parent, Kind::Directory, links)?;
    let Some(name) = path.file_name() else {
        return open(root, path);
    };
    let made = match kind {
        Kind::Directory => fs::mkdirat(&dir, name, Mode::from(0o755)),
        Kind::File => fs::mknodat(&dir, name, FileType::RegularFile, Mode::from(0o644), 0),
    };
    if made != Err(Errno::EXIST) {
        made?;
    } else if let Ok(target) = fs::readlinkat(&dir, name, Vec::new()) {
        *links = links.checked_sub(1).ok_or(Errno::LOOP)?;
        let target = parent.join(OsStr::from_bytes(target.as_bytes()));
        create_within(root, &target, kind, links)?;
    }
    open(root, path)
}

#[cfg(test)]
mod tests {
    use std::fs::{File, create_dir, read_dir};
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_dots_stay_inside() {
        let top = tempfile::tempdir().unwrap();
        let (root, outside) = (top.path().join("root"), top.path().join("outside"));
        create_dir(&root).unwrap();
        create_dir(&outside).unwrap();
        symlink(&outside, root.join("absolute")).unwrap();
        symlink("../outside/deep/file", root.join("relative")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        let tree = File::open(&root).unwrap();
        let make = |path: &str| create(tree.as_fd(), Path::new(path), Kind::File).map(drop);

        for path in ["/absolute/a", "/relative", "/new/../../outside/b"] {
            assert_eq!(make(path), Ok(()), "{path}");
        }
        assert_eq!(make("/loop/a"), Err(Errno::LOOP));
        assert_eq!(read_dir(&outside).unwrap().count(), 0);
        let mirrored = root.join(outside.strip_prefix("/").unwrap());
        assert!(mirrored.join("a").is_file());
        assert!(root.join("outside/deep/file").is_file());
        assert!(root.join("outside/b").is_file());
    }
}
