//! A root whose changes stay in the VM: an overlay, with a tmpfs above the host's files.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::Result;
use rustix::mount::{MountFlags, mount};

use super::NEXT_ROOT;

/// Mounts it on [`NEXT_ROOT`], and leaves the caller in `tree`. `options` are for the tmpfs.
pub fn attach(tree: &OwnedFd, options: &[String]) -> Result<()> {
    let (options, flags) = (CString::new(options.join(","))?, MountFlags::empty());
    mount("tmpfs", NEXT_ROOT, "tmpfs", flags, options.as_c_str())?;
    let (upper, work) = (format!("{NEXT_ROOT}/upper"), format!("{NEXT_ROOT}/work"));
    fs::create_dir(&upper)?;
    fs::create_dir(&work)?;
    // The overlay's top has the attributes of its upper layer's.
    let top = rustix::fs::fstat(tree)?;
    chown(&upper, Some(top.st_uid), Some(top.st_gid))?;
    fs::set_permissions(&upper, Permissions::from_mode(top.st_mode))?;
    // Its path could hold the characters that separate options.
    rustix::process::fchdir(tree)?;
    let layers = format!("lowerdir=.,upperdir={upper},workdir={work},redirect_dir=on,xino=on");
    let layers = CString::new(layers)?;
    Ok(mount(
        "overlay",
        NEXT_ROOT,
        "overlay",
        flags,
        layers.as_c_str(),
    )?)
}
