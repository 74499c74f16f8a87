//! Takes the machine from a bare initramfs to one that can run containers.

use std::ffi::CStr;
use std::fs;

use anyhow::{Context, Result};
use runxc_protocol::SHARE_TAG;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit, umask};

use crate::{cgroup, rootfs, sys};

const MAX_FILES: u64 = 1 << 20;
const MAX_TASKS: u64 = 1 << 20;

/// The kernel derives these limits from the size of memory. A container expects those of a host,
/// which is far larger than its own memory limit.
const SETTINGS: &[(&str, u64)] = &[
    ("/proc/sys/fs/epoll/max_user_watches", MAX_FILES),
    ("/proc/sys/fs/file-max", i64::MAX as u64),
    ("/proc/sys/fs/inotify/max_user_watches", MAX_FILES),
    ("/proc/sys/kernel/threads-max", MAX_TASKS),
    ("/proc/sys/vm/overcommit_memory", 1),
];

pub fn prepare() -> Result<()> {
    // With a heap for each thread, a clone would copy more pages and page tables.
    // SAFETY: sets a tunable of the allocator, which may be done at any time.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    umask(Mode::empty());
    leave_initial_root().context("leave the initial root")?;
    attach("devtmpfs", "devtmpfs", "/dev", None)?;
    fill_standard_descriptors()?;
    attach("proc", "proc", "/proc", None)?;
    attach("sysfs", "sysfs", "/sys", None)?;
    // Moving a process into a cgroup waits for a grace period, which otherwise takes several ticks.
    // A kernel without SMP has neither the wait nor the file.
    let _ = sys::set("/sys/kernel/rcu_expedited", 1);
    attach("cgroup2", "cgroup2", cgroup::ROOT, None)?;
    cgroup::enable_controllers()?;
    cgroup::prepare()?;
    attach(SHARE_TAG, "virtiofs", rootfs::SHARE, None)?;
    for (path, value) in SETTINGS {
        sys::set(path, value)?;
    }
    raise_limits().context("raise resource limits")
}

/// pivot_root(2) refuses to move the initial root, but will move a bind mount of it.
fn leave_initial_root() -> Result<()> {
    // The running program stays in memory, and nothing else needs the file.
    let _ = fs::remove_file("/init");
    fs::create_dir_all(rootfs::NEXT_ROOT)?;
    mount_bind("/", rootfs::NEXT_ROOT)?;
    chdir(rootfs::NEXT_ROOT)?;
    mount_move(".", "/")?;
    Ok(chroot(".")?)
}

fn attach(source: &str, fs_type: &str, place: &str, data: Option<&CStr>) -> Result<()> {
    fs::create_dir_all(place)
        .and_then(|()| Ok(mount(source, place, fs_type, MountFlags::empty(), data)?))
        .with_context(|| format!("mount {fs_type} on {place}"))
}

/// Keeps later descriptors off the numbers 0 to 2.
fn fill_standard_descriptors() -> Result<()> {
    loop {
        let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
        if std::os::fd::AsRawFd::as_raw_fd(&null) > 2 {
            return Ok(());
        }
        std::mem::forget(null);
    }
}

/// Processes inherit these unless their spec has others.
fn raise_limits() -> rustix::io::Result<()> {
    let limits = [
        (Resource::Nofile, Some(MAX_FILES)),
        (Resource::Nproc, None),
        (Resource::Sigpending, Some(MAX_TASKS)),
    ];
    limits.into_iter().try_for_each(|(resource, limit)| {
        let (current, maximum) = (limit, limit);
        setrlimit(resource, Rlimit { current, maximum })
    })
}
