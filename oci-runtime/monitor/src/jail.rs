//! The monitor's root: a read-only tmpfs with one directory per container, and nothing else.
//!
//! The monitor cannot mount, or write to that tmpfs. So the names in it are the host's alone, and
//! adding or removing a tree follows no path that the guest controls.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use runxc_spec::Rights;
use runxc_sys::mount::{self, Depth};
use runxc_sys::privileges;
use rustix::fs::inotify::{self, CreateFlags};
use rustix::fs::{AtFlags, Mode, OFlags, Uid};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space, set_thread_res_uid};

/// The file server holds one for each file that the guest has in use.
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// What a jailed process keeps of /proc/self.
pub struct Own {
    /// /proc/self/fd, cut off from the rest of /proc.
    pub descriptors: OwnedFd,
    pub page_map: Option<File>,
    pub mountinfo: File,
}

/// A user may have 128 inotify instances, which a host full of containers would use up, and root's
/// daemons need theirs. So root counts each monitor's to a user ID that nobody has. A rootless
/// monitor's counts to its user, and may not be had.
pub fn inotify() -> Option<OwnedFd> {
    const UNUSED_IDS: u32 = 0xfffe_0000;
    let stranger = Uid::from_raw(UNUSED_IDS + u32::from(RandomState::new().hash_one(()) as u16));
    let own = geteuid();
    let is_stranger = set_thread_res_uid(None, stranger, None).is_ok();
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
    if is_stranger {
        set_thread_res_uid(None, own, None).expect("a process can take back its real ID");
    }
    instance.ok()
}

/// What a monitor's jail starts with.
pub enum Contents<'a> {
    Nothing,
    /// As for [`attach`].
    Tree(&'a str, OwnedFd),
    /// A namespace from [`build`].
    Built(OwnedFd),
}

impl Contents<'_> {
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Nothing => None,
            Self::Tree(_, fd) | Self::Built(fd) => Some(fd.as_fd()),
        }
    }
}

/// Turns the mount namespace that the calling process has to itself into a jail, and returns it.
pub fn build(name: &str, tree: OwnedFd) -> io::Result<OwnedFd> {
    let namespace = File::open("/proc/self/ns/mnt")?;
    replace_root(Some((name, tree))).map(|()| namespace.into())
}

fn replace_root(tree: Option<(&str, OwnedFd)>) -> io::Result<()> {
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    let root = mount::skeleton()?;
    if let Some((name, _)) = tree {
        rustix::fs::mkdirat(&root, name, Mode::from(0o755))?;
    }
    mount::make_read_only(&root, Depth::Top)?;
    mount::attach(&root, File::open("/proc")?)?;
    mount::pivot_into(root)?;
    tree.map_or(Ok(()), |(name, tree)| {
        mount::attach(tree, File::open(name)?)
    })
}

/// Confines the calling process. Unless the jail is built, it must have a mount namespace to itself.
pub fn enter(rights: &Rights, contents: Contents) -> io::Result<Own> {
    let descriptors = mount::clone("/proc/self/fd", Depth::Top)?;
    let own = mount::clone("/proc/self", Depth::Top)?;
    match contents {
        Contents::Nothing => replace_root(None),
        Contents::Tree(name, tree) => replace_root(Some((name, tree))),
        Contents::Built(namespace) => switch_to(namespace),
    }?;

    let both = |limit| Rlimit {
        current: Some(limit),
        maximum: Some(limit),
    };
    if setrlimit(Resource::Nofile, both(MAX_DESCRIPTORS)).is_err() {
        let most = getrlimit(Resource::Nofile)
            .maximum
            .unwrap_or(MAX_DESCRIPTORS);
        setrlimit(Resource::Nofile, both(most))?;
    }
    // A dump would hold the guest's memory.
    setrlimit(Resource::Core, both(0))?;
    privileges::restrict_as(
        rights.uid,
        rights.gid,
        &rights.groups,
        rights.capabilities(),
    )?;
    // Opened any earlier, they would show physical addresses and the host's mounts.
    let open = |name| rustix::fs::openat(&own, name, OFlags::CLOEXEC, Mode::empty());
    Ok(Own {
        descriptors,
        page_map: open("pagemap").ok().map(File::from),
        mountinfo: open("mountinfo")?.into(),
    })
}

/// Mounts a detached tree at /`name` in the jail whose mount namespace is `jail`.
pub fn attach(jail: impl AsFd, name: &str, tree: OwnedFd) -> io::Result<()> {
    let home = File::open("/proc/self/ns/mnt")?;
    switch_to(jail)?;
    rustix::fs::mkdirat(writable_root()?, name, Mode::from(0o755))?;
    mount::attach(tree, File::open(format!("/{name}"))?)?;
    switch_to(home)
}

/// Undoes [`attach`]. The calling process must be in the jail's mount namespace.
pub fn detach(name: &str) -> io::Result<()> {
    // A create that was cut short may not have got as far as the mount, or the directory.
    let _ = unmount(
        format!("/{name}"),
        UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
    );
    match rustix::fs::unlinkat(writable_root()?, name, AtFlags::REMOVEDIR) {
        Ok(()) | Err(rustix::io::Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn switch_to(namespace: impl AsFd) -> io::Result<()> {
    Ok(move_into_link_name_space(
        namespace.as_fd(),
        Some(LinkNameSpaceType::Mount),
    )?)
}

/// A second view of the jail's root, which the monitor cannot reach.
fn writable_root() -> io::Result<OwnedFd> {
    let root = mount::clone("/", Depth::Top)?;
    mount::make_writable(&root)?;
    Ok(root)
}
