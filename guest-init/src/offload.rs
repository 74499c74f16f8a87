//! An interface's offloads, by the ethtool interface.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::sys;

const ETHTOOL_SGRO: u32 = 0x2c;

/// The host has merged what segments it could, and a veth would not try again either.
pub fn stop_merging_segments(index: u32) -> io::Result<()> {
    let (family, kind) = (AddressFamily::INET, SocketType::DGRAM);
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    let mut command = [ETHTOOL_SGRO, 0];
    // SAFETY: all zeros is an ifreq. The first call fills in its name, and the second reads
    // `command` as a struct ethtool_value.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_ifru.ifru_ifindex = index as i32;
        let fd = socket.as_raw_fd();
        sys::check(libc::ioctl(fd, libc::SIOCGIFNAME, &raw mut request))?;
        request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
        sys::check(libc::ioctl(fd, libc::SIOCETHTOOL, &raw mut request)).map(drop)
    }
}
