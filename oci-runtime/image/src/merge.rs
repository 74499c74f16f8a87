//! Lays an unpacked layer over a root, as hard links. No symbolic link is followed on either side.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::unpack::LISTED;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";

pub fn merge(layer: &Path, root: &Path) -> Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let below = merge_directory(&layer.join(&path), &root.join(&path));
        let below = below.with_context(|| format!("cannot put {path:?} in the image's root"))?;
        pending.extend(below.into_iter().map(|name| path.join(name)));
    }
    Ok(())
}

/// Returns the names of the directories in it, which are made but not filled.
fn merge_directory(from: &Path, to: &Path) -> io::Result<Vec<PathBuf>> {
    let entries: Vec<_> = fs::read_dir(from)?.collect::<Result<_, _>>()?;
    let (whiteouts, files): (Vec<_>, Vec<_>) =
        (entries.iter()).partition(|entry| entry.file_name().as_bytes().starts_with(WHITEOUT));
    // They hide only what lower layers have.
    for name in whiteouts.iter().map(|entry| entry.file_name()) {
        match &name.as_bytes()[WHITEOUT.len()..] {
            _ if name == OPAQUE => fs::read_dir(to)?.try_for_each(|it| remove(&it?.path()))?,
            b"" | b"." | b".." => return Err(io::Error::other("a whiteout names no file")),
            hidden => remove(&to.join(OsStr::from_bytes(hidden)))?,
        }
    }
    let mut directories = Vec::new();
    for entry in files {
        let place = to.join(entry.file_name());
        if !entry.file_type()?.is_dir() {
            remove(&place)?;
            fs::hard_link(entry.path(), place)?;
            continue;
        }
        if !place.symlink_metadata().is_ok_and(|old| old.is_dir()) {
            remove(&place)?;
            make_directory(&place)?;
        }
        directories.push(entry.file_name().into());
    }
    if let Ok(mark) = from.join(LISTED).symlink_metadata() {
        let own = from.symlink_metadata()?;
        chown(to, Some(own.uid()), Some(own.gid()))?;
        fs::set_permissions(to, own.permissions())?;
        File::open(to)?.set_modified(mark.modified()?)?;
    }
    Ok(directories)
}

/// Whatever the umask is.
pub fn make_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
