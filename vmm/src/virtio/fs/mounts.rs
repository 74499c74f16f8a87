//! Which file system of the host a path of the share is on. This comes from the mount table, as
//! any question to a file system that has stopped answering would wait too.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use foldhash::HashSet;
use rustix::io::{ReadWriteFlags, preadv2};

use crate::sync::lock;

/// Its device number. The default stands for any that cannot be told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FileSystemId(u32, u32);

pub struct Mounts {
    share: PathBuf,
    mountinfo: Option<File>,
    /// `None` until it is next needed.
    table: Mutex<Option<Table>>,
}

#[derive(Default)]
struct Table {
    points: BTreeMap<PathBuf, FileSystemId>,
    /// The last component of each, which spares most names a look at their whole path.
    names: HashSet<OsString>,
}

impl Mounts {
    pub fn new(share: PathBuf, mountinfo: Option<File>) -> Self {
        Self {
            share,
            mountinfo,
            table: Mutex::default(),
        }
    }

    pub fn expire(&self) {
        *lock(&self.table) = None;
    }

    /// `path` is relative to the share.
    pub fn file_system_of(&self, path: &Path) -> FileSystemId {
        let path = self.share.join(path);
        let nearest = |table: &Table| path.ancestors().find_map(|p| table.points.get(p).copied());
        self.with_table(nearest).unwrap_or_default()
    }

    /// Whether a file system is mounted on `name`, in the directory whose path `parent` gives.
    pub fn is_mount_point(&self, parent: impl FnOnce() -> Option<String>, name: &str) -> bool {
        let path = || Some(self.share.join(parent()?).join(name));
        self.with_table(|table| {
            table.names.contains(OsStr::new(name))
                && path().is_some_and(|path| table.points.contains_key(&path))
        })
    }

    fn with_table<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        // Without a table all files count as one file system, which only makes more of them wait.
        let load = || self.mountinfo.as_ref().and_then(|file| read(file).ok());
        look(lock(&self.table).get_or_insert_with(|| parse(&load().unwrap_or_default())))
    }
}

/// With the one call for reading that the file threads may make.
fn read(file: &File) -> io::Result<String> {
    let (mut text, mut part) = (Vec::new(), [0; 4096]);
    loop {
        let (room, offset) = (&mut [IoSliceMut::new(&mut part)], text.len() as u64);
        match preadv2(file, room, offset, ReadWriteFlags::empty())? {
            0 => return Ok(String::from_utf8_lossy(&text).into_owned()),
            len => text.extend_from_slice(&part[..len]),
        }
    }
}

/// A mount that covers another comes after it.
fn parse(mountinfo: &str) -> Table {
    const ESCAPES: [(&str, &str); 4] = [
        (r"\040", " "),
        (r"\011", "\t"),
        (r"\012", "\n"),
        (r"\134", r"\"),
    ];
    let entry = |line: &str| {
        let mut fields = line.split(' ');
        let ((major, minor), point) = (fields.nth(2)?.split_once(':')?, fields.nth(1)?);
        let unescape = |text: String, (from, to): (&str, &str)| text.replace(from, to);
        let point = ESCAPES.into_iter().fold(point.to_owned(), unescape);
        let id = FileSystemId(major.parse().ok()?, minor.parse().ok()?);
        Some((PathBuf::from(point), id))
    };
    let points: BTreeMap<_, _> = mountinfo.lines().filter_map(entry).collect();
    let names = points.keys().filter_map(|point| point.file_name());
    let names = names.map(OsString::from).collect();
    Table { points, names }
}

#[test]
fn a_path_is_on_the_nearest_mount_above_it() {
    let mut file = tempfile::tempfile().unwrap();
    let table = "1 0 0:30 / /share rw - tmpfs none rw\n\
        2 1 8:1 /rootfs /share/c rw - ext4 /dev/sda1 rw\n\
        3 2 0:41 / /share/c/my\\040data rw - fuse none rw\n\
        4 3 0:42 / /share/c/my\\040data rw - nfs4 server:/ rw\n\
        5 2 0:41 /config /share/c/etc/config rw - fuse none rw\n";
    io::Write::write_all(&mut file, table.as_bytes()).unwrap();
    let mounts = Mounts::new("/share".into(), Some(file));
    for (path, major, minor) in [
        ("", 0, 30),
        ("c/bin/sh", 8, 1),
        ("c/my data/a/b", 0, 42),
        ("c/my database", 8, 1),
        ("c/etc/config", 0, 41),
    ] {
        let found = mounts.file_system_of(path.as_ref());
        assert_eq!(found, FileSystemId(major, minor), "{path}");
    }
    assert!(mounts.is_mount_point(|| Some("c/etc".into()), "config"));
    assert!(!mounts.is_mount_point(|| Some("c".into()), "config"));
}
