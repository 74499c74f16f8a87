//! The root of each VM is an overlay. The template writes to a layer over the image, and each clone
//! to one of its own over both. Those layers are in memory, in private mount namespaces.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use runxc_sys::mount::{self, Depth};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

/// Every host has this directory, and no volume may come from it.
const BENCH: &str = "/dev/pts";
/// Where [`mount_root`] leaves it.
pub const ROOT: &str = "/dev/pts/root";
/// What the template has written.
pub const TEMPLATE_FILES: &str = "/dev/pts/upper";

/// The calling process must have a mount namespace to itself.
pub fn prepare(image: &Path, scratch: u64) -> io::Result<()> {
    mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    let image = mount::clone(image, Depth::Top)?;
    mount::make_read_only(&image, Depth::Top)?;
    mount_tmpfs(BENCH, scratch)?;
    for name in ["image", "root", "clone"] {
        fs::create_dir(Path::new(BENCH).join(name))?;
    }
    mount::attach(image, File::open(format!("{BENCH}/image"))?)
}

/// The calling process must have a copy of that namespace to itself.
pub fn mount_root(is_clone: bool, scratch: u64) -> io::Result<()> {
    let (own, below) = match is_clone {
        true => (format!("{BENCH}/clone"), TEMPLATE_FILES.to_owned()),
        false => (BENCH.to_owned(), format!("{BENCH}/image")),
    };
    let mut lower = below.clone();
    if is_clone {
        mount_tmpfs(&own, scratch)?;
        lower += &format!(":{BENCH}/image");
    }
    // The root takes its owner and mode from the upper layer.
    let (upper, pattern) = (format!("{own}/upper"), fs::metadata(below)?);
    fs::create_dir(&upper)?;
    chown(&upper, Some(pattern.uid()), Some(pattern.gid()))?;
    fs::set_permissions(&upper, pattern.permissions())?;
    fs::create_dir(format!("{own}/work"))?;
    let options =
        format!("lowerdir={lower},upperdir={upper},workdir={own}/work,index=off,metacopy=off");
    mount_with("overlay", ROOT, &options)
}

fn mount_tmpfs(place: &str, size: u64) -> io::Result<()> {
    // An inode costs about a kilobyte, which the size does not count.
    let inodes = size / 4096 + 1024;
    mount_with(
        "tmpfs",
        place,
        &format!("mode=700,size={size},nr_inodes={inodes}"),
    )
}

fn mount_with(fs_type: &str, place: &str, options: &str) -> io::Result<()> {
    let options = std::ffi::CString::new(options)?;
    Ok(mount(
        fs_type,
        place,
        fs_type,
        MountFlags::NODEV,
        &*options,
    )?)
}
