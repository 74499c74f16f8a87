//! The side that gets the files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FallocateFlags, FileType, Gid, Mode, Timespec, Timestamps, UTIME_OMIT, Uid,
    XattrFlags, chownat, fallocate, fstatvfs, linkat, mkdirat, mknodat, removexattr, setxattr,
    symlinkat, syncfs, utimensat,
};

use crate::messages::{Attributes, Change, Item, Kind};
use crate::pieces;
use crate::tree::{Found, Tree, at, is_carried};

/// With more changed files than this, their whole file system is written out at once.
const MAX_SINGLE_SYNCS: usize = 64;

pub struct Target {
    tree: Tree,
    open: Option<(PathBuf, File)>,
    /// Since the last flush. `None` if they are too many.
    unsynced: Option<BTreeSet<PathBuf>>,
    /// A changed file of each file system.
    file_systems: BTreeMap<u64, File>,
}

impl Target {
    pub fn open(top: &Path) -> io::Result<Self> {
        Ok(Self {
            tree: Tree::open(top)?,
            open: None,
            unsynced: Some(BTreeSet::new()),
            file_systems: BTreeMap::new(),
        })
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        let top = self.tree.get("".as_ref())?;
        // A new file system has that.
        Ok(top.names()?.iter().all(|name| name == "lost+found")
            && (top.about.is_dir() || top.about.len() == 0))
    }

    /// Its file system's device, and the bytes that are free there.
    pub fn room(&self) -> io::Result<(u64, u64)> {
        let top = self.tree.get("".as_ref())?;
        let about = fstatvfs(&top.handle)?;
        Ok((
            top.about.dev(),
            about.f_bavail.saturating_mul(about.f_frsize),
        ))
    }

    pub fn list(&self, mut send: impl FnMut(Item) -> io::Result<()>) -> io::Result<()> {
        let mut seen = HashSet::new();
        self.tree.walk(|path, found| {
            let mut list = || {
                send(Item::Entry {
                    path: path.into(),
                    inode: found.inode(),
                    kind: found.kind()?,
                    size: found.about.len(),
                    attributes: found.attributes()?,
                })?;
                match found.about.is_file() && seen.insert(found.inode()) {
                    true => {
                        pieces::read(found, |offset, piece, _| send(Item::Piece(offset, piece)))
                    }
                    false => Ok(()),
                }
            };
            list().map_err(at(path))
        })
    }

    pub fn apply(&mut self, change: Change) -> io::Result<()> {
        let path = match &change {
            Change::Remove(path)
            | Change::Make(path, _)
            | Change::Link { path, .. }
            | Change::Open(path)
            | Change::Describe(path, _) => path.into(),
            _ => self
                .open
                .as_ref()
                .map(|open| open.0.clone())
                .unwrap_or_default(),
        };
        self.carry_out(&path, change).map_err(at(&path))
    }

    fn carry_out(&mut self, path: &Path, change: Change) -> io::Result<()> {
        let open = || {
            self.open
                .as_ref()
                .map(|open| &open.1)
                .ok_or_else(|| io::Error::other("no file is open"))
        };
        match change {
            Change::Remove(_) => self.remove(path),
            Change::Make(_, kind) => self.make(path, kind),
            Change::Link { to, .. } => self.link(path, to.as_ref()),
            Change::Open(_) => {
                let found = Some(self.tree.get(path)?).filter(|found| found.about.is_file());
                let found = found.ok_or_else(|| io::Error::other("it is not a regular file"))?;
                self.open = Some((path.into(), File::options().write(true).open(found.path())?));
                Ok(())
            }
            Change::Resize(size) => open()?.set_len(size),
            Change::Write(offset, bytes) => open()?.write_all_at(&bytes, offset),
            Change::MakeHole { start, end } => {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                Ok(fallocate(open()?, flags, start, end.saturating_sub(start))?)
            }
            // Every change is followed by this one, for its file or its directory.
            Change::Describe(_, attributes) => {
                let found = self.tree.get(path)?;
                describe(&found, &attributes)?;
                self.note(path, &found)
            }
            Change::Nothing => Ok(()),
            Change::Flush => self.flush(),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = self.tree.parent(path)?;
        match self.tree.get(path)?.about.is_dir() {
            true => fs::remove_dir_all(parent.path().join(name)),
            false => fs::remove_file(parent.path().join(name)),
        }
    }

    fn make(&self, path: &Path, kind: Kind) -> io::Result<()> {
        let (Found { handle: parent, .. }, name) = self.tree.parent(path)?;
        let node = |kind| mknodat(&parent, name, kind, Mode::RUSR | Mode::WUSR, 0);
        Ok(match kind {
            Kind::Directory => mkdirat(&parent, name, Mode::RWXU),
            Kind::File => node(FileType::RegularFile),
            Kind::Symlink(target) => symlinkat(target, &parent, name),
            Kind::Fifo => node(FileType::Fifo),
            Kind::Socket => node(FileType::Socket),
            Kind::Device => Err(rustix::io::Errno::PERM),
        }?)
    }

    fn link(&self, path: &Path, to: &Path) -> io::Result<()> {
        let ((parent, name), (old_parent, old_name)) =
            (self.tree.parent(path)?, self.tree.parent(to)?);
        match self.tree.find(path)? {
            Some(found) if found.inode() == self.tree.get(to)?.inode() => return Ok(()),
            Some(_) => fs::remove_file(parent.path().join(name))?,
            None => {}
        }
        Ok(linkat(
            &old_parent.handle,
            old_name,
            &parent.handle,
            name,
            AtFlags::empty(),
        )?)
    }

    fn note(&mut self, path: &Path, found: &Found) -> io::Result<()> {
        if found.about.is_file() || found.about.is_dir() {
            if let std::collections::btree_map::Entry::Vacant(place) =
                self.file_systems.entry(found.about.dev())
            {
                place.insert(File::open(found.path())?);
            }
            self.unsynced.as_mut().map(|all| all.insert(path.into()));
            self.unsynced.take_if(|all| all.len() > MAX_SINGLE_SYNCS);
        }
        Ok(())
    }

    /// What the container has made durable at the source must be durable here before it runs.
    fn flush(&mut self) -> io::Result<()> {
        self.open = None;
        let file_systems = std::mem::take(&mut self.file_systems);
        let Some(paths) = self.unsynced.replace(BTreeSet::new()) else {
            return Ok(file_systems.values().try_for_each(syncfs)?);
        };
        for path in paths {
            let found = self
                .tree
                .find(&path)?
                .filter(|it| it.about.is_file() || it.about.is_dir());
            found.map_or(Ok(()), |found| File::open(found.path())?.sync_all())?;
        }
        Ok(())
    }
}

/// In this order, because a new owner takes away set-user-ID and capabilities.
fn describe(found: &Found, new: &Attributes) -> io::Result<()> {
    let (handle, path, own) = (&found.handle, found.path(), AtFlags::EMPTY_PATH);
    let is_plain = |name: &Vec<u8>| is_carried(name);
    if found.kind()? == Kind::Device
        || !new.extended.keys().all(is_plain)
        || [new.owner.0, new.owner.1].contains(&u32::MAX)
    {
        return Err(rustix::io::Errno::PERM.into());
    }
    if new.owner != (found.about.uid(), found.about.gid()) {
        chownat(
            handle,
            "",
            Some(Uid::from_raw(new.owner.0)),
            Some(Gid::from_raw(new.owner.1)),
            own,
        )?;
    }
    if !found.about.is_symlink() {
        for name in found
            .extended_attributes()?
            .keys()
            .filter(|name| !new.extended.contains_key(*name))
        {
            removexattr(&path, &name[..])?;
        }
        for (name, value) in &new.extended {
            setxattr(&path, &name[..], value, XattrFlags::empty())?;
        }
        fs::set_permissions(&path, Permissions::from_mode(new.mode))?;
    }
    let times = Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec {
            tv_sec: new.modified.0,
            tv_nsec: new.modified.1,
        },
    };
    Ok(utimensat(handle, "", &times, own)?)
}
