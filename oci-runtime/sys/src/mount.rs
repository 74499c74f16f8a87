//! Mounting by descriptor, which no rename or symbolic link can redirect.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use crate::checked;

/// Whether an operation includes the mounts below the one that it names.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Depth {
    Top,
    Recursive,
}

/// A detached bind mount of `path`, or of `dir` itself if that is empty.
pub fn clone_at(dir: impl AsFd, path: impl AsRef<Path>, depth: Depth) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, depth == Depth::Recursive);
    Ok(mount::open_tree(dir, path.as_ref(), flags)?)
}

/// A detached bind mount. `..` leads nowhere from its top.
pub fn clone(path: impl AsRef<Path>, depth: Depth) -> io::Result<OwnedFd> {
    clone_at(CWD, path, depth)
}

/// A new, detached file system on which nothing can be run or opened as a device.
pub fn new(fs_type: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        mount::fsconfig_set_string(&context, *key, *value)?;
    }
    mount::fsconfig_create(&context)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(mount::fsmount(
        context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        inert,
    )?)
}

/// A tmpfs with room for mount points only.
pub fn skeleton() -> io::Result<OwnedFd> {
    new("tmpfs", &[("mode", "755"), ("size", "4k")])
}

/// Attaches a detached mount. Its descriptor goes on naming it.
pub fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mount, "", target, "", flags)?)
}

/// Sets `MOUNT_ATTR_*` flags.
pub fn restrict(mount: impl AsFd, flags: u64, depth: Depth) -> io::Result<()> {
    set_attributes(mount, [flags, 0, 0, 0], depth)
}

pub fn make_read_only(mount: impl AsFd, depth: Depth) -> io::Result<()> {
    restrict(mount, libc::MOUNT_ATTR_RDONLY, depth)
}

pub fn make_writable(mount: impl AsFd) -> io::Result<()> {
    set_attributes(mount, [0, libc::MOUNT_ATTR_RDONLY, 0, 0], Depth::Top)
}

/// Stops later mounts of the host from appearing in a tree.
pub fn make_private(mount: impl AsFd) -> io::Result<()> {
    set_attributes(mount, [0, 0, libc::MS_PRIVATE, 0], Depth::Recursive)
}

pub(crate) fn set_attributes(
    mount: impl AsFd,
    attributes: [u64; 4],
    depth: Depth,
) -> io::Result<()> {
    let [attr_set, attr_clr, propagation, userns_fd] = attributes;
    let attributes = libc::mount_attr {
        attr_set,
        attr_clr,
        propagation,
        userns_fd,
    };
    let flags = match depth {
        Depth::Top => libc::AT_EMPTY_PATH,
        Depth::Recursive => libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
    };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path is a C string, and `size` is that of the structure.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            &attributes,
            size,
        )
    })?;
    Ok(())
}

/// Makes an attached mount the root, and drops every other from the namespace.
pub fn pivot_into(root: impl AsFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

/// A line of /proc/self/mountinfo.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub id: u64,
    /// The directory of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub fs_type: String,
    pub fs_options: String,
}

impl Entry {
    /// Whether its path leads to it, and not to a later mount.
    pub fn is_visible(&self) -> bool {
        let found = statx(CWD, &self.point, AtFlags::NO_AUTOMOUNT, StatxFlags::MNT_ID);
        found.is_ok_and(|stat| stat.stx_mnt_id == self.id)
    }

    /// That of an overlay which can be written.
    pub(crate) fn upper_layer(&self) -> Option<PathBuf> {
        let mut options = self.fs_options.split(',');
        let path = options.find_map(|option| option.strip_prefix("upperdir="))?;
        Some(unescape(path.as_bytes()))
    }
}

pub fn table() -> io::Result<Vec<Entry>> {
    // The file has no size, and `fs::read` would begin with 32 bytes.
    let mut text = Vec::with_capacity(8192);
    File::open("/proc/self/mountinfo")?.read_to_end(&mut text)?;
    Ok(text
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

fn parse(line: &[u8]) -> Option<Entry> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let dash = 6 + fields.get(6..)?.iter().position(|field| field == b"-")?;
    let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
    Some(Entry {
        id: text(0)?.parse().ok()?,
        root: unescape(fields[3]),
        point: unescape(fields[4]),
        fs_type: text(dash + 1)?,
        fs_options: text(dash + 3)?,
    })
}

/// The kernel writes spaces, tabs, newlines and backslashes in octal.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b, c, rest @ ..] => {
                bytes.push((a & 7) << 6 | (b & 7) << 3 | c & 7);
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_escapes_and_optional_fields() {
        let line = br"36 35 0:9 / /a\040b\134 rw master:1 shared:2 - cgroup none rw,cpu";
        let entry = parse(line).unwrap();
        assert_eq!(entry.point, Path::new(r"/a b\"));
        assert_eq!((&*entry.fs_type, &*entry.fs_options), ("cgroup", "rw,cpu"));
    }
}
