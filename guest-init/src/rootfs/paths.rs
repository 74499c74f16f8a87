//! Makes mount points.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};

pub fn from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Makes a directory and those above it unless the path exists, and returns where it is.
pub fn make_dir(path: &Path) -> io::Result<PathBuf> {
    make(path, |path| DirBuilder::new().mode(0o755).create(path))
}

/// As [`make_dir`], with an empty file at the end.
pub fn make_file(path: &Path) -> io::Result<PathBuf> {
    make(path, |path| {
        let mode = Mode::from_raw_mode(0o755);
        Ok(mknodat(CWD, path, FileType::RegularFile, mode, 0)?)
    })
}

/// A link that leads nowhere gets its target made: images link /etc/resolv.conf into /run. The
/// kernel reports a loop of links as such, which ends the recursion.
fn make(path: &Path, create: fn(&Path) -> io::Result<()>) -> io::Result<PathBuf> {
    // Unlike statx, this does not attach a mount of the host that is about to be covered.
    match rustix::fs::stat(path) {
        Err(rustix::io::Errno::NOENT) => {}
        found => return Ok(found.map(|_| path.to_owned())?),
    }
    let parent = make_dir(path.parent().ok_or(ErrorKind::NotFound)?)?;
    let Some(name) = path.file_name() else {
        return Ok(parent.join(".."));
    };
    let path = parent.join(name);
    match fs::read_link(&path) {
        Ok(target) => make(&parent.join(target), create),
        Err(_) => match create(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(path),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn dangling_links_are_followed_and_loops_are_refused() {
        let top = std::env::temp_dir().join(format!("guest-init-{}", std::process::id()));
        make_dir(&top.join("etc")).unwrap();
        symlink("../run/dns/conf", top.join("etc/resolv.conf")).unwrap();
        symlink("loop", top.join("loop")).unwrap();
        make_file(&top.join("etc/resolv.conf")).unwrap();
        assert!(top.join("run/dns/conf").is_file());
        assert!(make_dir(&top.join("loop/below")).is_err());
        fs::remove_dir_all(top).unwrap();
    }
}
