//! One user's directory of boot templates.
//!
//! A template's modification time is set to 0 when it is made, so that any later write shows. Its
//! access time is that of its last use.

use std::fs::{self, DirBuilder, File, FileTimes, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, CWD, linkat, statvfs};

const TEMPLATE: &str = "template";
const LOCK: &str = "lock";
pub const WORKING_SET: &str = "pages";

#[derive(Clone)]
pub struct Store(pub PathBuf);

/// A template's file, as the directory shows it.
pub struct Entry {
    pub path: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
}

/// The right to make one template. Should two processes get it, the second's is dropped.
pub struct Turn(
    PathBuf,
    #[expect(dead_code, reason = "it holds the lock")] File,
);

impl Store {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name).with_extension(TEMPLATE)
    }

    /// Makes the directory if it is missing. Fails if anyone else could put a template there.
    pub fn prepare(&self) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        let dir = fs::metadata(&self.0)?;
        match dir.uid() == rustix::process::geteuid().as_raw() && dir.mode() & 0o022 == 0 {
            true => Ok(()),
            false => Err(io::Error::other("another user can write to it")),
        }
    }

    /// The most recently used come first.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let names = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            names => names?,
        };
        // Another process may remove one meanwhile.
        let entry = |name: fs::DirEntry| {
            let (path, file) = (name.path(), name.metadata().ok()?);
            (path.extension()? == TEMPLATE).then_some(Entry {
                bytes: file.blocks() * 512,
                last_used: file.accessed().ok()?,
                path,
            })
        };
        let mut entries: Vec<_> = names.flatten().filter_map(entry).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        Ok(entries)
    }

    /// Removes the least recently used, until the rest take at most `limit` bytes.
    pub fn evict(&self, limit: u64) -> io::Result<()> {
        let mut total = 0;
        for entry in self.entries()? {
            total += entry.bytes;
            if total > limit {
                remove(&entry.path)?;
            }
        }
        Ok(())
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let space = statvfs(&self.0)?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// `None` if another process keeps it for longer than `patience`.
    pub fn take_turn(&self, template: &Path, patience: Duration) -> io::Result<Option<Turn>> {
        let (path, start) = (template.with_extension(LOCK), Instant::now());
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)?;
        while start.elapsed() < patience {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Turn(path, file))),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 8);
                }
            }
        }
        Ok(None)
    }

    /// A file without a name, of which nothing is left if this process is killed.
    pub fn draft(&self) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o400);
        options.custom_flags(libc::O_TMPFILE).open(&self.0)
    }

    pub fn publish(&self, draft: &File, template: &Path) -> io::Result<()> {
        let times = FileTimes::new().set_accessed(SystemTime::now());
        draft.set_times(times.set_modified(SystemTime::UNIX_EPOCH))?;
        let own = format!("/proc/self/fd/{}", draft.as_raw_fd());
        match linkat(CWD, own, CWD, template, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // One that stays is empty, and is used again.
        let _ = fs::remove_file(&self.0);
    }
}

pub fn is_as_published(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.modified()? == SystemTime::UNIX_EPOCH)
}

pub fn note_use(file: &File) -> io::Result<()> {
    file.set_times(FileTimes::new().set_accessed(SystemTime::now()))
}

/// The VMs that run on it keep it, and its space, until they end.
pub fn remove(template: &Path) -> io::Result<()> {
    remove_file(template)?;
    remove_file(&template.with_extension(WORKING_SET))
}

pub fn remove_file(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn store_with(names: &[&str]) -> (tempfile::TempDir, Store) {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let store = Store(dir.path().join("store"));
        store.prepare().unwrap();
        for name in names {
            let mut draft = store.draft().unwrap();
            draft.write_all(&[1; 4096]).unwrap();
            store.publish(&draft, &store.path(name)).unwrap();
        }
        (dir, store)
    }

    #[test]
    fn the_least_recently_used_go_first() {
        let (_dir, store) = store_with(&["a", "b", "c"]);
        note_use(&File::open(store.path("a")).unwrap()).unwrap();
        store.evict(2 * 4096).unwrap();
        let left: Vec<_> = store
            .entries()
            .unwrap()
            .into_iter()
            .map(|e| e.path)
            .collect();
        assert_eq!(left, [store.path("a"), store.path("c")]);
    }

    #[test]
    fn a_write_shows_and_a_use_does_not() {
        let (_dir, store) = store_with(&["a"]);
        let file = File::open(store.path("a")).unwrap();
        note_use(&file).unwrap();
        assert!(is_as_published(&file).unwrap());
        file.set_permissions(fs::Permissions::from_mode(0o600))
            .unwrap();
        fs::write(store.path("a"), [2; 4096]).unwrap();
        assert!(!is_as_published(&file).unwrap());
    }

    #[test]
    fn one_has_the_turn_at_a_time_and_leaves_nothing() {
        let (_dir, store) = store_with(&[]);
        let take = || {
            store
                .take_turn(&store.path("a"), Duration::from_millis(200))
                .unwrap()
        };
        let (first, _draft) = (take().unwrap(), store.draft().unwrap());
        assert!(take().is_none());
        drop(first);
        assert!(take().is_some());
        assert_eq!(fs::read_dir(&store.0).unwrap().count(), 0);
    }

    #[test]
    fn a_directory_that_others_can_write_to_is_refused() {
        let (_dir, store) = store_with(&[]);
        fs::set_permissions(&store.0, fs::Permissions::from_mode(0o1777)).unwrap();
        assert!(
            store
                .prepare()
                .unwrap_err()
                .to_string()
                .contains("another user")
        );
    }
}
