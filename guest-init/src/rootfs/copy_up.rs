//! `tmpcopyup`: fills a tmpfs with what it covers.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, mknodat, openat, readlinkat, statat};
use rustix::io::Errno;
use rustix::path::Arg;

/// Copies what the directory `from` holds into `to`, with owners and permissions. It leaves out
/// the `volumes`, which the host has mounted there already.
pub fn copy(from: OwnedFd, to: &Path, volumes: &[PathBuf]) -> Result<()> {
    for entry in Dir::new(from.try_clone()?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let to = to.join(name);
        if name != "." && name != ".." && !volumes.contains(&to) {
            copy_entry(&from, name, &to, volumes).with_context(|| name.display().to_string())?;
        }
    }
    Ok(())
}

fn copy_entry(dir: &OwnedFd, name: &OsStr, to: &Path, volumes: &[PathBuf]) -> Result<()> {
    let Some(stat) = if_allowed(statat(dir, name, AtFlags::SYMLINK_NOFOLLOW))? else {
        return Ok(());
    };
    let kind = FileType::from_raw_mode(stat.st_mode);
    match kind {
        FileType::Directory => {
            fs::create_dir(to)?;
            if let Some(from) = open(dir, name)? {
                copy(from, to, volumes)?;
            }
        }
        FileType::RegularFile => {
            let mut copy = File::create(to)?;
            if let Some(from) = open(dir, name)? {
                io::copy(&mut File::from(from), &mut copy)?;
            }
        }
        FileType::Symlink => {
            let target = readlinkat(dir, name, Vec::new())?;
            symlink(OsStr::from_bytes(target.as_bytes()), to)?;
        }
        _ => mknodat(CWD, to, kind, Mode::empty(), stat.st_rdev)?,
    }
    lchown(to, Some(stat.st_uid), Some(stat.st_gid))?;
    if kind != FileType::Symlink {
        // After the owner, whose change clears the set-ID bits.
        fs::set_permissions(to, Permissions::from_mode(stat.st_mode))?;
    }
    Ok(())
}

/// Returns `None` if the host will not let the container read it.
pub fn open(dir: impl AsFd, path: impl Arg) -> rustix::io::Result<Option<OwnedFd>> {
    if_allowed(openat(dir, path, OFlags::CLOEXEC, Mode::empty()))
}

fn if_allowed<T>(result: rustix::io::Result<T>) -> rustix::io::Result<Option<T>> {
    match result {
        Err(Errno::ACCESS) => Ok(None),
        result => result.map(Some),
    }
}
