//! `tmpcopyup`: fills a tmpfs with what it covers.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, mknodat, openat, readlinkat, statat};

/// Copies what the directory `from` holds into `to`, with owners and permissions. It leaves out
/// the `volumes`, which the host has mounted there already.
pub fn copy(from: OwnedFd, to: &Path, volumes: &[PathBuf]) -> Result<()> {
    for entry in Dir::read_from(&from)? {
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
    let stat = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let open = || openat(dir, name, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    let kind = FileType::from_raw_mode(stat.st_mode);
    match kind {
        FileType::Directory => {
            fs::create_dir(to)?;
            copy(open()?, to, volumes)?;
        }
        FileType::RegularFile => drop(io::copy(&mut File::from(open()?), &mut File::create(to)?)?),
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
