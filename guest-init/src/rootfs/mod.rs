//! Builds a container's view of the file system, in its first process.
//!
//! The root changes first, so the kernel resolves every later path inside the container, whatever
//! symbolic links the image holds.

mod copy_up;
mod devices;
mod mounts;
mod options;
mod paths;
mod private;
mod shared_tmpfs;

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use runxc_protocol::{Container, Mount, MountSource};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, openat2, stat};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags, mount, mount_bind,
    mount_bind_recursive, mount_change, move_mount, unmount,
};
use rustix::process::{chdir, chroot, fchdir, pivot_root};

use self::mounts::{Pending, clone_mount, destination, make_read_only, open_source};
pub use self::shared_tmpfs::SharedTmpfs;
use crate::process::OpenTerminal;

/// Where guest-init has the host's share.
pub const SHARE: &str = "/share";

/// An empty directory, on which a root is put together.
pub const NEXT_ROOT: &str = "/next";

/// Each mount namespace that is first to enter a mount of the host gets a file system of its own for
/// it. Entered here, it is one for all containers, which then share its sockets, locks and pages.
pub fn attach_common_volumes(spec: &Container) -> Result<()> {
    for mount in &spec.mounts {
        if let MountSource::Share(path) = &mount.source {
            open_source(CWD, &Path::new(SHARE).join(path), ResolveFlags::empty())
                .with_context(|| mounts::failure(mount))?;
        }
    }
    Ok(())
}

/// The caller must have a mount namespace of its own.
pub fn enter(spec: &Container, shared: &SharedTmpfs, open_terminal: OpenTerminal) -> Result<()> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private)?;
    let open = |path: &Path| open_source(CWD, path, ResolveFlags::empty());
    let outer_root = open(Path::new("/"))?;
    let tree = open(&Path::new(SHARE).join(&spec.root)).context("open the container's root")?;
    let mut pending = Vec::new();
    let private_root = spec.private_root();
    for mount in &spec.mounts[..spec.mounts.len() - usize::from(private_root.is_some())] {
        if !is_out_of_reach(&tree, &destination(mount)) {
            pending
                .push(Pending::new(mount, &tree, shared).with_context(|| mounts::failure(mount))?);
        }
    }
    if let Some(mount) = private_root {
        private::attach(&tree, &mount.options).context("make the root private")?;
    } else {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        move_mount(clone_mount(&tree)?, "", CWD, NEXT_ROOT, flags)?;
    }
    chdir(NEXT_ROOT)?;
    chroot(".")?;

    let is_volume = |mount: &&Mount| mount.source == MountSource::Volume;
    let volumes: Vec<_> = spec
        .mounts
        .iter()
        .filter(is_volume)
        .map(destination)
        .collect();
    if !spec
        .mounts
        .iter()
        .any(|m| destination(m) == Path::new("/dev"))
    {
        devices::mount_dev().context("mount /dev")?;
    }
    let mut read_only_later = Vec::new();
    for mount in pending {
        read_only_later.extend(mount.attach(&volumes)?);
    }
    leave(outer_root).context("enter the container's root")?;
    devices::populate(&spec.devices)?;
    if let Some(terminal) = open_terminal()? {
        let console = paths::make_file(Path::new("/dev/console"))?;
        mount_bind(terminal, console).context("mount /dev/console")?;
    }
    // A directory that cannot be made is reported when it cannot be entered.
    let _ = paths::make_dir(paths::from_bytes(&spec.process.cwd));

    for path in &read_only_later {
        make_read_only(path).with_context(|| format!("make {path:?} read-only"))?;
    }
    if spec.read_only_root {
        make_read_only(Path::new("/")).context("make the root read-only")?;
    }
    if let Some(name) = spec.root_propagation.as_deref().filter(|n| !n.is_empty()) {
        let flags = options::propagation(name);
        mount_change(
            "/",
            flags.with_context(|| format!("unknown propagation {name:?}"))?,
        )?;
    }
    for path in &spec.read_only_paths {
        protect(Path::new(path)).with_context(|| format!("can't make {path:?} read-only"))?;
    }
    for path in &spec.masked_paths {
        mask(Path::new(path)).with_context(|| format!("can't mask path {path}"))?;
    }
    Ok(())
}

/// The host serves files with no more rights than the container's processes can gain. What it keeps
/// from guest-init, they could not reach either.
fn is_out_of_reach(tree: &OwnedFd, path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(tree, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).err() == Some(Errno::ACCESS)
}

/// Turns the chroot, which kept the sources of mounts at hand, into the namespace's root.
fn leave(outer_root: OwnedFd) -> Result<()> {
    fchdir(outer_root)?;
    chroot(".")?;
    chdir(NEXT_ROOT)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(chdir("/")?)
}

fn protect(path: &Path) -> Result<()> {
    match mount_bind_recursive(path, path) {
        Err(Errno::NOENT | Errno::ACCESS) => Ok(()),
        result => result
            .map_err(Into::into)
            .and_then(|()| make_read_only(path)),
    }
}

fn mask(path: &Path) -> rustix::io::Result<()> {
    match stat(path).map(|file| FileType::from_raw_mode(file.st_mode)) {
        Ok(FileType::Directory) => mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None),
        Ok(_) => mount_bind("/dev/null", path),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => Ok(()),
        Err(error) => Err(error),
    }
}
