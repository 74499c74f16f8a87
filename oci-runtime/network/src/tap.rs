//! Makes taps. One lasts as long as its descriptor.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use runxc_netlink::link::Link;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{OpenTreeFlags, open_tree};

const PREFIX: &str = "runxc";

pub fn is_tap(link: &Link) -> bool {
    let number = link.name.strip_prefix(PREFIX);
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

/// A hold on /dev/net that outlasts a change of root.
pub struct Factory(rustix::io::Result<OwnedFd>);

impl Factory {
    /// A failure is reported when a tap is needed, as a container without a network needs none.
    pub fn open() -> Self {
        // From a detached mount, ".." leads nowhere.
        let detached = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let plain = |_| rustix::fs::open("/dev/net", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Self(open_tree(CWD, "/dev/net", detached | OpenTreeFlags::AT_RECURSIVE).or_else(plain))
    }

    /// Returns a tap in the calling thread's network namespace, and its name.
    pub fn create(&self) -> io::Result<(OwnedFd, String)> {
        self.open_queue(&format!("{PREFIX}%d"), 0)
    }

    /// The same with at least one queue. Also returns the descriptors of those after the first.
    pub fn create_with_queues(&self, count: u8) -> io::Result<(OwnedFd, String, Vec<OwnedFd>)> {
        let flags = if count > 1 { libc::IFF_MULTI_QUEUE } else { 0 };
        let (first, name) = self.open_queue(&format!("{PREFIX}%d"), flags)?;
        let further = (1..count).map(|_| Ok(self.open_queue(&name, flags)?.0));
        let further = further.collect::<io::Result<_>>()?;
        Ok((first, name, further))
    }

    fn open_queue(&self, pattern: &str, kind: i32) -> io::Result<(OwnedFd, String)> {
        let dir = self.0.as_ref().map_err(|error| *error)?;
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let tap = rustix::fs::openat(dir, "tun", flags, Mode::empty())?;

        // A `struct ifreq`: the name, then the flags.
        let mut request = [0; size_of::<libc::ifreq>()];
        let kind = (kind | libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
        request[..pattern.len()].copy_from_slice(pattern.as_bytes());
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&kind.to_ne_bytes());
        // SAFETY: TUNSETIFF reads and writes one ifreq, which is the size of `request`.
        if unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let name = CStr::from_bytes_until_nul(&request).map_err(io::Error::other)?;
        Ok((tap, name.to_string_lossy().into_owned()))
    }
}
