//! What a VM must renew when it wakes from a snapshot, or on another host.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use runxc_protocol::Identity;
use rustix::system::sethostname;

use crate::sys::{self, check};
use crate::{clock, network, page_cache, tunnel};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// `is_in_uts` says whether the calling thread is in the container's UTS namespace.
pub fn assume(identity: &Identity, is_in_uts: bool) -> Result<()> {
    clock::set(identity.now)?;
    reseed(&identity.seed)?;
    if let Some(name) = &identity.hostname {
        ensure!(
            is_in_uts,
            "the container's first thread has ended, so it cannot be renamed"
        );
        sethostname(name.as_bytes()).context("set the hostname")?;
        tunnel::set_own_name(name);
    }
    page_cache::note_restore();
    // Its neighbours find it anyway, when they next ask.
    sys::log_failure("announce the container", network::announce());
    Ok(())
}

/// Does beforehand what every clone of a snapshot would do alike.
pub fn prepare() -> std::io::Result<()> {
    random_device()?;
    page_cache::note_snapshot()
}

fn random_device() -> std::io::Result<&'static File> {
    static DEVICE: OnceLock<File> = OnceLock::new();
    match DEVICE.get() {
        Some(device) => Ok(device),
        None => File::open("/dev/urandom").map(|new| DEVICE.get_or_init(|| new)),
    }
}

pub fn reseed(seed: &[u8; 32]) -> Result<()> {
    add_entropy(seed).context("renew the kernel's randomness")
}

/// Without the second step, the kernel would go on with the old key for up to a minute.
fn add_entropy(seed: &[u8; 32]) -> Result<()> {
    #[repr(C)]
    struct PoolInfo(i32, i32, [u8; 32]);

    let info = PoolInfo(256, 32, *seed);
    let device = random_device()?;
    // SAFETY: the first request reads a count of bits, a length, and that many bytes. The second
    // takes no argument.
    unsafe {
        check(libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &info))?;
        check(libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0))?;
    }
    Ok(())
}
