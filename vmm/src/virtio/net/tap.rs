//! Settings of a tap device.

use std::fs::File;
use std::io;

use vmm_sys_util::ioctl::{ioctl_with_ref, ioctl_with_val};

use super::{GUEST_CSUM, GUEST_ECN, GUEST_TSO4, GUEST_TSO6, HEADER_LEN};
use crate::error::os_result;

pub fn prepare(tap: &File) -> io::Result<()> {
    // SAFETY: this request reads one int.
    os_result(unsafe { ioctl_with_ref(tap, libc::TUNSETVNETHDRSZ, &(HEADER_LEN as i32)) })?;
    Ok(rustix::io::ioctl_fionbio(tap, true)?)
}

/// Lets the host pass on the unfinished frames that the driver has agreed to take.
pub fn set_offloads(tap: &File, features: u64) -> io::Result<()> {
    let flag = |feature, flag| if features & feature != 0 { flag } else { 0 };
    let mut flags = flag(GUEST_TSO4, libc::TUN_F_TSO4) | flag(GUEST_TSO6, libc::TUN_F_TSO6);
    if flags != 0 {
        flags |= flag(GUEST_ECN, libc::TUN_F_TSO_ECN);
    }
    let flags = libc::c_ulong::from(flag(GUEST_CSUM, libc::TUN_F_CSUM | flags));
    // SAFETY: this request takes its argument by value.
    os_result(unsafe { ioctl_with_val(tap, libc::TUNSETOFFLOAD, flags) }).map(drop)
}

/// Whether the host may choose this queue of a multi-queue tap for the frames that it sends.
pub fn steer_flows(queue: &File, here: bool) -> io::Result<()> {
    let flag = match here {
        true => libc::IFF_ATTACH_QUEUE,
        false => libc::IFF_DETACH_QUEUE,
    };
    // SAFETY: all zeros is an ifreq, and this request reads one.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_ifru.ifru_flags = flag as i16;
        os_result(ioctl_with_ref(queue, libc::TUNSETQUEUE, &request)).map(drop)
    }
}
