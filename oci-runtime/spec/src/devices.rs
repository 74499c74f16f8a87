//! `linux.devices`. The guest has devices of its own, and can reach none of the host's.

use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use runxc_error::{Error, Result};
use runxc_protocol::Device;

pub const NO_DEVICES: &str = "a VM cannot use the host's devices (--device, --privileged)";

/// null, zero, full, random, urandom, tty and ptmx, which act the same in any kernel.
const UNIVERSAL: [(i64, i64); 7] = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)];

pub fn for_guest(device: &LinuxDevice) -> Result<Device> {
    let path = device.path().to_string_lossy().into_owned();
    let numbers = (device.major(), device.minor());
    let (kind, (major, minor)) = match device.typ() {
        LinuxDeviceType::P => (libc::S_IFIFO, (0, 0)),
        LinuxDeviceType::C | LinuxDeviceType::U if UNIVERSAL.contains(&numbers) => {
            (libc::S_IFCHR, numbers)
        }
        _ => return Err(Error::refused(format!("linux.devices {path}"), NO_DEVICES)),
    };
    Ok(Device {
        path,
        mode: kind | device.file_mode().unwrap_or(0o666) & 0o7777,
        major: major as u32,
        minor: minor as u32,
        uid: device.uid().unwrap_or(0),
        gid: device.gid().unwrap_or(0),
    })
}

/// The guest's own node, in place of a bind mount of a universal device.
pub fn in_place_of_bind(destination: &str, device: u64) -> Option<Device> {
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    UNIVERSAL
        .contains(&(major.into(), minor.into()))
        .then(|| Device {
            path: destination.to_owned(),
            mode: libc::S_IFCHR | 0o666,
            major,
            minor,
            uid: 0,
            gid: 0,
        })
}
