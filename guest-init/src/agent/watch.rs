//! Watches a directory, for a connection or for a client that asks from time to time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use runxc_protocol::agent::{Change, ChangeKind, Event, Watch};
use runxc_protocol::send;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use walkdir::WalkDir;

use super::user::User;
use super::{entries, refusal};
use crate::sys;

const MAX_KEPT_CHANGES: usize = 16384;
const MAX_WATCHERS: usize = 64;
const KINDS: [(ReadFlags, ChangeKind); 6] = [
    (ReadFlags::CREATE, ChangeKind::Create),
    (ReadFlags::MOVED_TO, ChangeKind::Create),
    (ReadFlags::MODIFY, ChangeKind::Write),
    (ReadFlags::DELETE, ChangeKind::Remove),
    (ReadFlags::MOVED_FROM, ChangeKind::Rename),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];

/// Closing the socket ends the watcher's thread.
type Kept = (Arc<Mutex<Watcher>>, UnixStream);
static KEPT: Mutex<BTreeMap<u64, Kept>> = Mutex::new(BTreeMap::new());

struct Watcher {
    inotify: Arc<OwnedFd>,
    top: PathBuf,
    options: Watch,
    directories: BTreeMap<i32, PathBuf>,
    changes: Vec<Change>,
    has_lost_changes: bool,
}

pub fn stream(top: &Path, options: Watch, user: &User, connection: &mut File) -> Result<()> {
    let mut watcher = Watcher::new(top, options)?;
    send(connection, &Event::Watching { watcher: 0 })?;
    while wait(&watcher.inotify, connection.as_fd())? {
        watcher.read(user);
        watcher.tell(connection)?;
    }
    Ok(())
}

/// Answers the call, and returns when the watcher is stopped.
pub fn keep(top: &Path, options: Watch, user: &User, connection: &mut File) -> Result<()> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let too_many = || format!("{MAX_WATCHERS} watchers exist already");
    let has_room = sys::lock(&KEPT).len() < MAX_WATCHERS;
    ensure!(has_room, refusal(ErrorKind::QuotaExceeded, too_many()));
    let (watcher, (stopper, stopped)) = (Watcher::new(top, options)?, UnixStream::pair()?);
    let (inotify, id) = (
        watcher.inotify.clone(),
        NEXT.fetch_add(1, Ordering::Relaxed),
    );
    let watcher = Arc::new(Mutex::new(watcher));
    sys::lock(&KEPT).insert(id, (watcher.clone(), stopper));
    sys::reply(connection, &Event::Watching { watcher: id });
    sys::reply(connection, &Event::Done);
    while wait(&inotify, stopped.as_fd())? {
        sys::lock(&watcher).read(user);
    }
    Ok(())
}

pub fn take(id: u64, user: &User, connection: &mut File) -> Result<()> {
    let found = sys::lock(&KEPT).get(&id).map(|kept| kept.0.clone());
    let found = found.ok_or_else(unknown)?;
    let mut watcher = sys::lock(&found);
    watcher.read(user);
    watcher.tell(connection)
}

pub fn stop(id: u64) -> Result<()> {
    sys::lock(&KEPT).remove(&id).map(drop).ok_or_else(unknown)
}

fn unknown() -> anyhow::Error {
    refusal(ErrorKind::NotFound, "there is no such watcher")
}

/// False once `other` has closed.
fn wait(inotify: &OwnedFd, other: BorrowedFd) -> Result<bool> {
    let mut fds = [inotify.as_fd(), other].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    sys::poll(&mut fds, None)?;
    Ok(fds[1].revents().is_empty())
}

impl Watcher {
    fn new(top: &Path, options: Watch) -> Result<Self> {
        fs::read_dir(top).with_context(|| top.display().to_string())?;
        let mut watcher = Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?.into(),
            top: top.into(),
            options,
            directories: BTreeMap::new(),
            changes: Vec::new(),
            has_lost_changes: false,
        };
        watcher.add(top);
        Ok(watcher)
    }

    /// Returns what a recursive watch found below the directory. Each is watched before it is read.
    fn add(&mut self, directory: &Path) -> Vec<PathBuf> {
        let bits = KINDS.iter().fold(0, |all, (flag, _)| all | flag.bits());
        let (mut pending, mut found) = (vec![directory.to_owned()], Vec::new());
        while let Some(next) = pending.pop() {
            match inotify::add_watch(&self.inotify, &next, WatchFlags::from_bits_retain(bits)) {
                Ok(watch) => drop(self.directories.insert(watch, next.clone())),
                Err(error) => self.has_lost_changes |= error != rustix::io::Errno::NOENT,
            }
            let depth = usize::from(self.options.is_recursive);
            let inside = WalkDir::new(&next).max_depth(depth).into_iter();
            for file in inside.flatten().filter(|file| file.depth() == 1) {
                pending.extend(file.file_type().is_dir().then(|| file.path().to_owned()));
                found.push(file.into_path());
            }
        }
        found
    }

    fn read(&mut self, user: &User) {
        let (inotify, mut buffer) = (self.inotify.clone(), [MaybeUninit::uninit(); 4096]);
        let mut reader = inotify::Reader::new(&*inotify, &mut buffer);
        // A busy directory must not keep the changes from being sent.
        let mut count = 0..MAX_KEPT_CHANGES / 4;
        while count.next().is_some() || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { return };
            let flags = event.events();
            self.has_lost_changes |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            let kind = KINDS.iter().find(|(flag, _)| flags.contains(*flag));
            let place = self.directories.get(&event.wd()).zip(event.file_name());
            let Some(((directory, name), &(_, kind))) = place.zip(kind) else {
                continue;
            };
            let path = directory.join(std::ffi::OsStr::from_bytes(name.to_bytes()));
            self.note(&path, kind, user);
            match kind {
                _ if !self.options.is_recursive || !flags.contains(ReadFlags::ISDIR) => {}
                ChangeKind::Create => {
                    (self.add(&path).iter()).for_each(|it| self.note(it, kind, user))
                }
                ChangeKind::Rename => self.directories.retain(|_, it| !it.starts_with(&path)),
                _ => {}
            }
        }
    }

    fn note(&mut self, path: &Path, kind: ChangeKind, user: &User) {
        if self.changes.len() >= MAX_KEPT_CHANGES {
            self.has_lost_changes = true;
            return;
        }
        let exists = !matches!(kind, ChangeKind::Remove | ChangeKind::Rename);
        let describe = || entries::describe(path, &user.accounts).ok();
        self.changes.push(Change {
            name: (path.strip_prefix(&self.top).unwrap_or(path).display()).to_string(),
            kind,
            entry: (self.options.has_entries && exists)
                .then(describe)
                .flatten(),
        });
    }

    fn tell(&mut self, connection: &mut File) -> Result<()> {
        let changes = std::mem::take(&mut self.changes);
        let lost = || refusal(ErrorKind::QuotaExceeded, "too many changes; some are lost");
        ensure!(!std::mem::take(&mut self.has_lost_changes), lost());
        let mut events = changes.into_iter().map(Event::Change);
        Ok(events.try_for_each(|event| send(connection, &event))?)
    }
}
