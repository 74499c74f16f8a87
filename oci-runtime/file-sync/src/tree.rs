//! Reaches the files of a tree without following a link, and reads their attributes.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, getxattr, listxattr, openat2, readlinkat};
use rustix::io::Errno;

use crate::messages::{Attributes, Inode, Kind};

/// The most that Linux takes, for a list of names and for a value.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// Its top may be a single file.
pub struct Tree(File);

/// A file that is held, but not open: it may be a FIFO or a device.
pub struct Found {
    pub handle: File,
    pub about: Metadata,
}

/// Labels and an overlay's marks belong to each host.
pub fn is_carried(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")
        || name.starts_with(b"system.posix_acl_")
        || name == b"security.capability"
}

pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        io::Error::new(
            error.kind(),
            format!("{:.200?}: {error}", path.to_string_lossy()),
        )
    }
}

impl Tree {
    pub fn open(top: &Path) -> io::Result<Self> {
        Ok(Self(
            rustix::fs::open(top, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into(),
        ))
    }

    /// `None` if nothing has that name, or a link lies on the way.
    pub fn find(&self, path: &Path) -> io::Result<Option<Found>> {
        require_plain(path)?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let handle = match path.as_os_str().is_empty() {
            true => self.0.try_clone()?,
            false => match openat2(&self.0, path, flags, Mode::empty(), resolve) {
                // The last is for a directory that is moved meanwhile.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => return Ok(None),
                opened => opened?.into(),
            },
        };
        Ok(Some(Found {
            about: handle.metadata()?,
            handle,
        }))
    }

    pub fn get(&self, path: &Path) -> io::Result<Found> {
        self.find(path)?.ok_or(ErrorKind::NotFound.into())
    }

    /// The top has none, so it is never removed or replaced.
    pub fn parent<'a>(&self, path: &'a Path) -> io::Result<(Found, &'a OsStr)> {
        require_plain(path)?;
        let split = path.parent().zip(path.file_name());
        let (parent, name) = split
            .ok_or_else(|| io::Error::other("it is a file on one host, and not on the other"))?;
        Ok((self.get(parent)?, name))
    }

    /// Each directory comes before what is in it.
    pub fn walk(&self, mut visit: impl FnMut(&Path, &Found) -> io::Result<()>) -> io::Result<()> {
        let mut pending = vec![PathBuf::new()];
        while let Some(path) = pending.pop() {
            if let Some(found) = self.find(&path).map_err(at(&path))? {
                visit(&path, &found)?;
                pending.extend(
                    found
                        .names()
                        .map_err(at(&path))?
                        .iter()
                        .map(|name| path.join(name)),
                );
            }
        }
        Ok(())
    }
}

fn require_plain(path: &Path) -> io::Result<()> {
    let is_plain = path
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    is_plain
        .then_some(())
        .ok_or_else(|| io::Error::other("it leads out of the tree"))
}

impl Found {
    /// For the calls that take no such handle. It leads to this very file.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    pub fn inode(&self) -> Inode {
        (self.about.dev(), self.about.ino())
    }

    pub fn kind(&self) -> io::Result<Kind> {
        Ok(match FileType::from_raw_mode(self.about.mode()) {
            FileType::Directory => Kind::Directory,
            FileType::RegularFile => Kind::File,
            FileType::Symlink => {
                Kind::Symlink(OsString::from_vec(readlinkat(&self.handle, "", [])?.into()))
            }
            FileType::Fifo => Kind::Fifo,
            FileType::Socket => Kind::Socket,
            _ => Kind::Device,
        })
    }

    /// Those in a directory.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        match self.about.is_dir() {
            true => fs::read_dir(self.path())?
                .map(|entry| Ok(entry?.file_name()))
                .collect(),
            false => Ok(Vec::new()),
        }
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        let about = &self.about;
        Ok(Attributes {
            mode: about.mode() & 0o7777,
            owner: (about.uid(), about.gid()),
            modified: (about.mtime(), about.mtime_nsec()),
            extended: self.extended_attributes()?,
        })
    }

    pub fn extended_attributes(&self) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let (path, mut names) = (self.path(), Vec::with_capacity(MAX_ATTRIBUTE));
        match listxattr(&path, rustix::buffer::spare_capacity(&mut names)) {
            Ok(_) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
        let mut all = BTreeMap::new();
        for name in names
            .split(|&byte| byte == 0)
            .filter(|name| is_carried(name))
        {
            let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
            match getxattr(&path, name, rustix::buffer::spare_capacity(&mut value)) {
                Ok(_) => drop(all.insert(name.to_vec(), value.as_slice().into())),
                Err(Errno::NODATA) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(all)
    }
}
