//! The next clone's jail, which a short-lived process builds while no request waits for it.
//!
//! The launcher touches none of its files, so a volume that has stopped answering cannot hold it up.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use runxc_ipc::channel::Channel;
use runxc_spec::{HostMount, Rootfs};
use runxc_sys::fork;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

/// The device and inode of each volume's source.
type Sources = Vec<(u32, u32, u64)>;

pub struct SpareJail {
    /// Its mount namespace waits in it.
    channel: Channel,
    mountinfo: File,
}

impl SpareJail {
    /// Also returns the process that runs `build`, in a mount namespace of its own.
    pub fn start(
        plan: &Rootfs,
        build: impl FnOnce() -> Option<OwnedFd>,
    ) -> io::Result<(Self, Pid)> {
        let mountinfo = File::open("/proc/self/mountinfo")?;
        let (channel, theirs) = Channel::pair()?;
        let make = move || {
            // SAFETY: it uses no other descriptor of the launcher, and never returns to it.
            unsafe { fork::keep_only(&[theirs.as_fd()], None) }.ok()?;
            let (sources, jail) = (sources(plan).ok()?, build()?);
            theirs.send_with(&sources, Some(jail.as_fd())).ok()
        };
        // The clone then builds its own, and reports the failure.
        let status = || make().map_or(fork::FAILED, |()| 0);
        let pid = fork::fork(UnshareFlags::NEWNS, status)?;
        Ok((Self { channel, mountinfo }, pid))
    }

    /// Fires when the host mounts or unmounts anything. This jail may then lack a mount, or keep
    /// one busy.
    pub fn staleness(&self) -> PollFd<'_> {
        PollFd::new(&self.mountinfo, PollFlags::PRI)
    }

    /// `None` if it could not be made, or a volume has been replaced since.
    pub fn take(self, plan: &Rootfs) -> Option<OwnedFd> {
        let (then, jail): (Sources, _) = self.channel.receive_with().ok()?;
        jail.filter(|_| sources(plan).is_ok_and(|now| now == then))
    }
}

fn sources(plan: &Rootfs) -> rustix::io::Result<Sources> {
    let paths = plan.mounts.iter().filter_map(|step| match step {
        HostMount::Volume { source, .. } => Some(source),
        _ => None,
    });
    let found = paths.map(|path| statx(CWD, path, AtFlags::empty(), StatxFlags::INO));
    found
        .map(|stat| stat.map(|it| (it.stx_dev_major, it.stx_dev_minor, it.stx_ino)))
        .collect()
}
