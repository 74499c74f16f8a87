//! Hears which names of a tree change, so that a pass need not look at the others.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::tree::Found;

const NEW_NAME: ReadFlags = ReadFlags::CREATE.union(ReadFlags::MOVED_TO);
const OLD_NAME: ReadFlags = ReadFlags::DELETE.union(ReadFlags::MOVED_FROM);
const CHANGES: ReadFlags = NEW_NAME
    .union(OLD_NAME)
    .union(ReadFlags::MODIFY)
    .union(ReadFlags::ATTRIB);
/// A busy tree must not keep a pass from starting. Linux queues fewer by default.
const MAX_EVENTS: usize = 1 << 20;

/// How far to look at a name.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Look {
    /// Its times tell whether it has changed. For a directory, at all that is below it.
    Below,
    /// It has changed.
    Itself,
    Both,
}

pub struct Watcher {
    /// `None` once the host has refused a watch.
    inotify: Option<OwnedFd>,
    paths: HashMap<i32, PathBuf>,
}

impl Watcher {
    pub fn new() -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            paths: HashMap::new(),
        }
    }

    /// Call it before reading the directory.
    pub fn watch(&mut self, path: &Path, found: &Found) {
        let add = |fd| {
            inotify::add_watch(
                fd,
                found.path(),
                WatchFlags::from_bits_retain(CHANGES.bits()),
            )
        };
        match self.inotify.as_ref().and_then(|fd| add(fd).ok()) {
            Some(watch) => drop(self.paths.insert(watch, path.into())),
            None => self.inotify = None,
        }
    }

    /// Since the last call. If that is not known, it is everything.
    pub fn changes(&mut self) -> BTreeMap<PathBuf, Look> {
        let (mut changes, everything) = (BTreeMap::new(), [(PathBuf::new(), Look::Both)]);
        let Some(inotify) = self.inotify.as_ref().filter(|_| !self.paths.is_empty()) else {
            return everything.into();
        };
        let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        for _ in 0..MAX_EVENTS {
            let Ok(event) = reader.next() else {
                return changes;
            };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                changes.extend(everything.clone());
            }
            let Some(watched) = self.paths.get(&event.wd()) else {
                continue;
            };
            let mut note = |path: PathBuf, look: Look| {
                let known = changes.entry(path).or_insert(look);
                *known = look.max(*known);
            };
            if event.file_name().is_none() || event.events().intersects(NEW_NAME | OLD_NAME) {
                note(watched.clone(), Look::Itself);
            }
            if let Some(name) = event.file_name() {
                let look = if event.events().intersects(NEW_NAME) {
                    Look::Both
                } else {
                    Look::Itself
                };
                note(watched.join(OsStr::from_bytes(name.to_bytes())), look);
            }
        }
        changes.extend(everything);
        changes
    }
}
