//! The nodes and links of /dev.

use std::io::ErrorKind;
use std::os::unix::fs::{lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use runxc_protocol::Device;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};

use super::paths;

const STANDARD: [(&str, u32, u32); 6] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
];

const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Leaves alone whatever a mount has put in a node's place.
pub fn populate(extra: &[Device]) -> Result<()> {
    let standard = STANDARD.map(|(path, major, minor)| Device {
        path: path.into(),
        mode: libc::S_IFCHR | 0o666,
        major,
        minor,
        uid: 0,
        gid: 0,
    });
    for device in extra
        .iter()
        .filter(|d| d.path != "/dev/ptmx")
        .chain(&standard)
    {
        create(device).with_context(|| format!("create device {}", device.path))?;
    }
    for (path, target) in LINKS {
        match symlink(target, path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => result.with_context(|| format!("link {path}"))?,
        }
    }
    Ok(())
}

/// For a spec that mounts nothing on /dev: the host's share cannot hold device nodes.
pub fn mount_dev() -> Result<()> {
    let dev = paths::make_dir(Path::new("/dev"))?;
    Ok(mount(
        "tmpfs",
        dev,
        "tmpfs",
        MountFlags::NOSUID,
        c"mode=755",
    )?)
}

fn create(device: &Device) -> Result<()> {
    let path = Path::new(&device.path);
    if let Some(parent) = path.parent().filter(|parent| *parent != Path::new("/dev")) {
        paths::make_dir(parent)?;
    }
    let (kind, mode) = (
        FileType::from_raw_mode(device.mode),
        Mode::from_raw_mode(device.mode),
    );
    match mknodat(CWD, path, kind, mode, makedev(device.major, device.minor)) {
        Err(Errno::EXIST) => return Ok(()),
        result => result?,
    }
    Ok(lchown(path, Some(device.uid), Some(device.gid))?)
}
