//! Gives a container the host's block devices that its spec names.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use runxc_error::{Context, Result};
use runxc_monitor::TIME_LIMIT;
use runxc_protocol::Device;
use runxc_spec::Disk;

use crate::sandbox::Sandbox;

impl Sandbox {
    /// Returns its node for the guest. Call it before [`open_jail`](Self::open_jail): the VM has the
    /// disk for as long as the container's proxy holds it.
    pub fn plug_disk(&self, disk: &Disk) -> Result<Device> {
        let Device {
            path, major, minor, ..
        } = &disk.node;
        let what = format!("cannot use the block device {major}:{minor} for {path}");
        let slot = self
            .connect(TIME_LIMIT)?
            .plug_disk(&open(disk).context(what)?)?;
        Ok(Device {
            major: Device::DISK_SLOT,
            minor: slot.into(),
            ..disk.node.clone()
        })
    }
}

fn open(disk: &Disk) -> io::Result<runxc_vmm::Disk> {
    let Device { major, minor, .. } = disk.node;
    let sys = PathBuf::from(format!("/sys/dev/block/{major}:{minor}"));
    let path = disk.source.clone().map_or_else(|| node_of(&sys), Ok)?;
    let is_read_only = disk.is_read_only || fs::read(sys.join("ro")).is_ok_and(|it| it == b"1\n");
    let mut options = File::options();
    options.read(true).write(!is_read_only);
    let mut file = options.custom_flags(libc::O_DIRECT).open(&path)?;
    let found = file.metadata()?;
    if !found.file_type().is_block_device() || found.rdev() != rustix::fs::makedev(major, minor) {
        return Err(io::Error::other(format!(
            "{} is another device",
            path.display()
        )));
    }
    let (size, block_size) = (
        file.seek(SeekFrom::End(0))?,
        rustix::fs::ioctl_blksszget(&file)?,
    );
    Ok(runxc_vmm::Disk::new(file, size, block_size, is_read_only))
}

/// The name that the host's kernel has given it.
fn node_of(sys: &Path) -> io::Result<PathBuf> {
    let event = fs::read_to_string(sys.join("uevent"))?;
    let name = event.lines().find_map(|line| line.strip_prefix("DEVNAME="));
    Ok(Path::new("/dev").join(name.ok_or(ErrorKind::NotFound)?))
}
