//! Builds a container's files on the host: its root, with the volumes mounted.
//!
//! Whatever the spec hides or makes read-only is so here, where the guest cannot undo it. Every
//! path is resolved beneath the root's descriptor, and every mount goes onto a descriptor.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Result};
use runxc_protocol::{Container, Mount, MountSource};
use runxc_spec::{HostMount, Rootfs, is_host_interface};
use runxc_sys::beneath::{self, Kind};
use runxc_sys::mount::{self, Depth};
use rustix::fs::{AtFlags, Mode, StatxFlags, fstat, statx};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};

use crate::volumes::{INERT, Mapped};

/// Detached copies of the root and of each volume.
pub struct Sources {
    rootfs: File,
    root: OwnedFd,
    /// One entry for each mount of the plan.
    volumes: Vec<Option<OwnedFd>>,
}

pub struct Tree {
    root: OwnedFd,
    /// Holds an empty file and an empty directory, to mask others with.
    scratch: OwnedFd,
    covers: Vec<OwnedFd>,
    /// Mount points of the guest that are covered only for the engine, so that `cp` fails there.
    /// A cover that the guest can see is one more line in the container's /proc/mounts.
    late_covers: Vec<PathBuf>,
}

impl Sources {
    /// The calling process must have a mount namespace to itself.
    pub fn open(plan: &Rootfs, mapped: &mut Mapped) -> Result<Self> {
        let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        mount_change("/", one_way).context("cannot isolate the container's mounts")?;
        let what = format!("cannot mount {}", plan.path.display());
        Ok(Self {
            rootfs: File::open(&plan.path).context(&what)?,
            root: mount::clone(&plan.path, Depth::Recursive).context(what)?,
            volumes: plan
                .mounts
                .iter()
                .map(|step| mapped.take_or_open(step))
                .collect::<Result<_>>()?,
        })
    }

    /// The guest's mounts learn what only the image can tell.
    pub fn assemble(self, plan: &Rootfs, guest: &mut Container) -> Result<Tree> {
        let umask = rustix::process::umask(Mode::empty());
        let place = || {
            // Only an attached mount can be copied from. The root then hides it, at the path
            // where hooks look for the container's files.
            let scratch = mount::skeleton()?;
            mount::attach(&scratch, &self.rootfs)?;
            beneath::create(scratch.as_fd(), Path::new("file"), Kind::File)?;
            beneath::create(scratch.as_fd(), Path::new("directory"), Kind::Directory)?;
            mount::attach(&self.root, &scratch)?;
            io::Result::Ok(scratch)
        };
        let scratch = place().context("cannot mount the container's root")?;
        let mut tree = Tree {
            scratch,
            root: self.root,
            covers: Vec::new(),
            late_covers: Vec::new(),
        };
        for (index, (step, volume)) in plan.mounts.iter().zip(self.volumes).enumerate() {
            tree.inherit_mode(&mut guest.mounts[index]);
            let path = Path::new(&guest.mounts[index].destination);
            let done = match (volume, step) {
                (Some(volume), _) => tree.add_volume(volume, path),
                (None, HostMount::Cover) => {
                    tree.add_cover(path, holds_host_mounts(plan, guest, path))
                }
                (None, _) => tree.mount_point(path, Kind::Directory).map(drop),
            };
            done.context(format_args!(
                "cannot mount on {} in the container",
                path.display()
            ))?;
        }
        let cwd = Path::new(OsStr::from_bytes(&guest.process.cwd));
        // One that cannot be made is reported when the guest cannot enter it.
        let _ = beneath::create(tree.root.as_fd(), cwd, Kind::Directory);
        rustix::process::umask(umask);
        Ok(tree)
    }
}

impl Tree {
    /// As under runc, a tmpfs has the mode of the directory that it covers, if there is one.
    fn inherit_mode(&self, mount: &mut Mount) {
        if is_kernel(mount, "tmpfs")
            && !mount
                .options
                .iter()
                .any(|option| option.starts_with("mode="))
        {
            let covered =
                beneath::open(self.root.as_fd(), Path::new(&mount.destination)).and_then(fstat);
            let mode = covered.map_or(0o1777, |stat| stat.st_mode & 0o7777);
            mount.options.push(format!("mode={mode:o}"));
        }
    }

    fn mount_point(&self, path: &Path, kind: Kind) -> io::Result<OwnedFd> {
        let point = self.below_root(beneath::create(self.root.as_fd(), path, kind)?)?;
        if Kind::of(&point)? != kind {
            return Err(Errno::NOTDIR.into());
        }
        Ok(point)
    }

    /// A mount over the root would not be part of the tree.
    fn below_root(&self, fd: OwnedFd) -> io::Result<OwnedFd> {
        if place_of(&fd)? == place_of(&self.root)? {
            return Err(io::Error::other("it leads to the container's root"));
        }
        Ok(fd)
    }

    fn add_volume(&self, volume: OwnedFd, destination: &Path) -> io::Result<()> {
        mount::attach(&volume, self.mount_point(destination, Kind::of(&volume)?)?)
    }

    fn add_cover(&mut self, path: &Path, holds_mounts: bool) -> io::Result<()> {
        if !holds_mounts && self.late_covers.iter().any(|late| path.starts_with(late)) {
            return Ok(());
        }
        let point = self.mount_point(path, Kind::Directory)?;
        let (mount_id, _) = place_of(&point)?;
        let is_on = |mount| place_of(mount).is_ok_and(|(id, _)| id == mount_id);
        if self.covers.iter().any(is_on) {
            return Ok(());
        }
        if !holds_mounts && is_on(&self.root) && is_empty(&point) {
            self.late_covers.push(path.to_owned());
            return Ok(());
        }
        let cover = mount::skeleton()?;
        mount::attach(&cover, point)?;
        self.covers.push(cover);
        Ok(())
    }

    /// Applies the restrictions, and returns a detached copy for the VM.
    pub fn seal(&self, guest: &Container, warn: impl Fn(String)) -> Result<OwnedFd> {
        for path in &guest.read_only_paths {
            self.protect(Path::new(path))
                .context(format_args!("cannot make {path} read-only"))?;
        }
        for path in &guest.masked_paths {
            self.mask(Path::new(path))
                .context(format_args!("cannot mask {path}"))?;
        }
        self.mask_host_interfaces(warn)
            .context("cannot check the mounts in the volumes")?;
        let share = || {
            let is_read_only = guest.read_only_root || guest.private_root().is_some();
            let read_only_root = is_read_only.then_some(&self.root);
            for mount in self.covers.iter().chain(read_only_root) {
                mount::make_read_only(mount, Depth::Top)?;
            }
            mount::restrict(&self.root, INERT, Depth::Recursive)?;
            mount::clone_at(&self.root, "", Depth::Recursive)
        };
        share().context("cannot restrict the container's mounts")
    }

    /// `None` if the path is not the host's: it is missing, or in a file system of the guest.
    fn find(&self, path: &Path) -> io::Result<Option<OwnedFd>> {
        match beneath::open(self.root.as_fd(), path) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn protect(&self, path: &Path) -> io::Result<()> {
        let Some(target) = self.find(path)? else {
            return Ok(());
        };
        let Ok(target) = self.below_root(target) else {
            return mount::make_read_only(&self.root, Depth::Top);
        };
        let copy = mount::clone_at(&target, "", Depth::Recursive)?;
        mount::make_read_only(&copy, Depth::Top)?;
        mount::attach(copy, target)
    }

    fn mask(&self, path: &Path) -> io::Result<()> {
        let Some(target) = self.find(path)? else {
            return Ok(());
        };
        let name = if Kind::of(&target)? == Kind::File {
            "file"
        } else {
            "directory"
        };
        let empty = mount::clone_at(&self.scratch, name, Depth::Top)?;
        mount::make_read_only(&empty, Depth::Top)?;
        mount::attach(empty, self.below_root(target)?)
    }

    /// A volume such as `/` brings the host's /proc, /sys and /dev with it.
    fn mask_host_interfaces(&self, warn: impl Fn(String)) -> io::Result<()> {
        let top = std::fs::read_link(format!("/proc/self/fd/{}", self.root.as_raw_fd()))?;
        let mut table = mount::table()?;
        table.retain(|entry| is_host_interface(&entry.fs_type));
        // Outermost first, which hides those below.
        table.sort_by(|a, b| a.point.cmp(&b.point));
        for entry in table {
            if let Ok(path) = entry.point.strip_prefix(&top)
                && let Some(target) = self.find(path)?
                && place_of(&target)?.0 == entry.id
            {
                self.mask(path)?;
                warn(format!(
                    "/{} is the host kernel's {}, and is left empty",
                    path.display(),
                    entry.fs_type
                ));
            }
        }
        Ok(())
    }

    /// Makes the tree this process's root, with a /proc for the engine's `top` and `cp`.
    pub fn enter(self, guest: &Container) -> Result<()> {
        let enter = || {
            for path in &self.late_covers {
                self.mask(path)?;
            }
            if guest
                .mounts
                .iter()
                .any(|mount| mount.destination == "/proc" && is_kernel(mount, "proc"))
            {
                let proc = mount::new("proc", &[])?;
                mount::make_read_only(&proc, Depth::Top)?;
                mount::attach(proc, self.mount_point(Path::new("/proc"), Kind::Directory)?)?;
            }
            mount::pivot_into(&self.root)
        };
        enter().context("cannot enter the container's root")
    }
}

fn holds_host_mounts(plan: &Rootfs, guest: &Container, path: &Path) -> bool {
    let mut all = plan.mounts.iter().zip(&guest.mounts);
    all.any(|(step, mount)| {
        *step != HostMount::Cover && Path::new(&mount.destination).starts_with(path)
    })
}

fn is_empty(dir: &OwnedFd) -> bool {
    let entries = std::fs::read_dir(format!("/proc/self/fd/{}", dir.as_raw_fd()));
    entries.is_ok_and(|mut entries| entries.next().is_none())
}

fn is_kernel(mount: &Mount, wanted: &str) -> bool {
    matches!(&mount.source, MountSource::Kernel { fs_type, .. } if fs_type == wanted)
}

/// The mount and the inode that a descriptor names.
fn place_of(fd: impl AsFd) -> io::Result<(u64, u64)> {
    let stat = statx(
        fd,
        "",
        AtFlags::EMPTY_PATH,
        StatxFlags::MNT_ID | StatxFlags::INO,
    )?;
    Ok((stat.stx_mnt_id, stat.stx_ino))
}
