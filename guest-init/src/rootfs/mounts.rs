//! The mounts of config.json.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use runxc_protocol::{BALLOON, Mount, MountSource};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{
    FsPickFlags, MountFlags, MoveMountFlags, OpenTreeFlags, fsconfig_reconfigure,
    fsconfig_set_flag, fsconfig_set_string, fspick, mount_change, move_mount, open_tree,
};

use super::options::{Attributes, Options};
use super::{SHARE, SharedTmpfs, copy_up, paths};
use crate::sys::check;

/// A mount on its way into the container.
pub struct Pending<'a> {
    mount: &'a Mount,
    destination: PathBuf,
    options: Options,
    /// What to bind. It lies outside the container's root.
    source: Option<OwnedFd>,
}

pub fn destination(mount: &Mount) -> PathBuf {
    Path::new("/").join(&mount.destination)
}

pub fn failure(mount: &Mount) -> String {
    let source = match &mount.source {
        MountSource::Kernel { fs_type, .. } => fs_type,
        MountSource::SharedTmpfs { .. } => "tmpfs",
        MountSource::Volume | MountSource::Share(_) => "a volume",
    };
    format!("error mounting {source} at {:?}", mount.destination)
}

impl<'a> Pending<'a> {
    /// Call before the root changes. `tree` is the container's directory in the share.
    pub fn new(mount: &'a Mount, tree: &OwnedFd, shared: &SharedTmpfs) -> Result<Self> {
        let destination = destination(mount);
        let outside = |path: PathBuf| open_source(CWD, &path, ResolveFlags::empty());
        let source = match &mount.source {
            MountSource::Volume => Some(open_source(
                tree.as_fd(),
                &destination,
                ResolveFlags::IN_ROOT,
            )),
            MountSource::Share(path) => Some(outside(Path::new(SHARE).join(path))),
            MountSource::SharedTmpfs { key, .. } => shared.path(key).map(outside),
            MountSource::Kernel { .. } => None,
        };
        Ok(Self {
            mount,
            destination,
            options: Options::parse(&mount.options),
            source: source.transpose()?,
        })
    }

    /// Returns the mount's path if it is to be read-only, but has yet to be filled.
    pub fn attach(self, volumes: &[PathBuf]) -> Result<Option<PathBuf>> {
        self.try_attach(volumes)
            .with_context(|| failure(self.mount))
    }

    fn try_attach(&self, volumes: &[PathBuf]) -> Result<Option<PathBuf>> {
        let (place, read_only_later) = match (&self.source, &self.mount.source) {
            (Some(source), _) => (self.bind(source)?, false),
            (None, MountSource::Kernel { fs_type, source }) => {
                self.create(fs_type, source, volumes)?
            }
            (None, _) => anyhow::bail!("it has no source"),
        };
        set_attributes(CWD, &place, self.options.recursive, libc::AT_RECURSIVE)?;
        for &flags in &self.options.propagation {
            mount_change(&place, flags)?;
        }
        Ok(read_only_later.then_some(place))
    }

    fn bind(&self, source: &OwnedFd) -> Result<PathBuf> {
        let tree = &clone_mount(source)?;
        let place = match FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode) {
            FileType::Directory => paths::make_dir(&self.destination)?,
            _ => paths::make_file(&self.destination)?,
        };
        let attributes = self.options.attributes;
        set_attributes(tree.as_fd(), Path::new(""), attributes, libc::AT_EMPTY_PATH)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(tree, "", CWD, &place, flags)?;
        if self.options.flags().contains(MountFlags::SYNCHRONOUS) && place.is_dir() {
            reconfigure(&place, |it| fsconfig_set_flag(it, "noqueue"))
                .context("make its writes synchronous")?;
        }
        if let Some(key) = (self.options.data.iter()).find_map(|it| it.strip_prefix(BALLOON)) {
            reconfigure(&place, |it| fsconfig_set_string(it, "balloon", key))
                .context("count its files as the VM's memory")?;
        }
        Ok(place)
    }

    fn create(&self, fs_type: &str, source: &str, volumes: &[PathBuf]) -> Result<(PathBuf, bool)> {
        let mut flags = self.options.flags();
        let is_tmpfs = fs_type == "tmpfs";
        // A tmpfs may have devices, copied files or mount points still to come.
        let read_only_later = is_tmpfs && flags.contains(MountFlags::RDONLY);
        if read_only_later {
            flags.remove(MountFlags::RDONLY);
        }
        let (fs_type, data) = match fs_type {
            "cgroup" | "cgroup2" => ("cgroup2", &[][..]),
            other => (other, &self.options.data[..]),
        };
        let place = paths::make_dir(&self.destination)?;
        let covered = (is_tmpfs && self.options.copy_up)
            .then(|| copy_up::open(CWD, &place))
            .transpose()?;
        let data = CString::new(data.join(","))?;
        rustix::mount::mount(source, &place, fs_type, flags, data.as_c_str())?;
        if let Some(covered) = covered.flatten() {
            copy_up::copy(covered, &place, volumes).context("tmpcopyup")?;
        }
        Ok((place, read_only_later))
    }
}

/// Sets an option of a directory's mount. An earlier kernel may lack it, with the feature behind it.
fn reconfigure(
    mount: &Path,
    set: impl FnOnce(&OwnedFd) -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    let file_system = fspick(CWD, mount, FsPickFlags::FSPICK_CLOEXEC)?;
    match set(&file_system) {
        Err(Errno::INVAL) => Ok(()),
        set => set.and_then(|()| fsconfig_reconfigure(&file_system)),
    }
}

/// Only a request for a directory enters a mount of the host, which the guest attaches on demand.
pub fn open_source(dir: BorrowedFd, path: &Path, resolve: ResolveFlags) -> Result<OwnedFd> {
    let open = |more| loop {
        match openat2(
            dir,
            path,
            OFlags::PATH | OFlags::CLOEXEC | more,
            Mode::empty(),
            resolve,
        ) {
            // Another container mounted or renamed something meanwhile.
            Err(Errno::AGAIN) => {}
            result => break result,
        }
    };
    Ok(open(OFlags::DIRECTORY).or_else(|_| open(OFlags::empty()))?)
}

/// The host's mounts below it come along, on demand.
pub fn clone_mount(source: &OwnedFd) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(open_tree(source, "", flags)?)
}

pub fn make_read_only(path: &Path) -> Result<()> {
    set_attributes(CWD, path, Attributes::READ_ONLY, 0)
}

fn set_attributes(dir: BorrowedFd, path: &Path, attributes: Attributes, flags: i32) -> Result<()> {
    if attributes == Attributes::default() {
        return Ok(());
    }
    let path = CString::new(path.as_os_str().as_bytes())?;
    let change = libc::mount_attr {
        attr_set: attributes.set,
        attr_clr: attributes.clear,
        propagation: 0,
        userns_fd: 0,
    };
    let (call, dir, size) = (
        libc::SYS_mount_setattr,
        dir.as_raw_fd(),
        size_of_val(&change),
    );
    // SAFETY: the path is a C string, and the pointer and size describe `change`.
    check(unsafe { libc::syscall(call, dir, path.as_ptr(), flags, &raw const change, size) })?;
    Ok(())
}
