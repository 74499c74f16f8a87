//! All that shapes a boot template. Its file holds this as JSON.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Error, Result};
use runxc_monitor::{Kernels, guest_init_path};
use runxc_spec::{Boot, Settings, VmResources, json};
use serde::{Deserialize, Serialize};

/// Raise this when an older runxc would misuse a template.
const VERSION: u32 = 2;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    version: u32,
    pub shape: Shape,
    origin: Origin,
}

/// What tells one template from another, and so names its file.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub boot: Boot,
    pub vcpus: u8,
    /// For containers, in bytes.
    pub memory: u64,
    kernel: PathBuf,
    guest_init: PathBuf,
}

/// What makes a template stale when it changes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Origin {
    /// With the next, this covers the host's kernel, its CPU and the features that KVM offers.
    host_boot_id: String,
    /// Of /dev/kvm, which is made anew when KVM is loaded again.
    kvm_inode: u64,
    kernel: Stamp,
    guest_init: Stamp,
}

/// A file's device, inode and time of change.
type Stamp = (u64, u64, i64, i64);

impl Key {
    pub fn new(vm: &VmResources, settings: &Settings) -> Result<Self> {
        let kernel = Kernels::new(settings)?.find(&vm.boot.kernel)?;
        let shape = Shape {
            boot: vm.boot.clone(),
            vcpus: vm.largest().vcpus,
            memory: vm.largest().capacity,
            kernel: kernel.folder.join("vmlinux"),
            guest_init: guest_init_path()?,
        };
        Ok(Self {
            version: VERSION,
            origin: Origin::of(&shape)?,
            shape,
        })
    }

    pub fn parse(label: &[u8]) -> Result<Self> {
        let key: Self = json::parse(label, "its label")?;
        match key.version {
            VERSION => Ok(key),
            other => Err(Error::Failed(format!("it has version {other}"))),
        }
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).context("cannot encode a template's label")
    }

    pub fn name(&self) -> Result<String> {
        let mut hasher = DefaultHasher::new();
        hasher.write(&serde_json::to_vec(&self.shape).context("cannot name a template")?);
        Ok(format!("{:016x}", hasher.finish()))
    }

    /// Fails unless a template with this key is what `wanted` describes.
    pub fn check_against(&self, wanted: &Self) -> Result<()> {
        match self.shape == wanted.shape {
            true => self.origin.check_against(&wanted.origin),
            false => Err(Error::Failed("it is that of another VM".into())),
        }
    }

    /// Fails if it is stale.
    pub fn check(&self) -> Result<()> {
        self.origin.check_against(&Origin::of(&self.shape)?)
    }
}

impl Origin {
    fn of(shape: &Shape) -> Result<Self> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        Ok(Self {
            host_boot_id: boot_id.context("cannot read the host's boot ID")?,
            kvm_inode: stamp(Path::new("/dev/kvm"))?.1,
            kernel: stamp(&shape.kernel)?,
            guest_init: stamp(&shape.guest_init)?,
        })
    }

    fn check_against(&self, now: &Self) -> Result<()> {
        let changes = [
            (
                self.host_boot_id != now.host_boot_id,
                "the host has rebooted",
            ),
            (self.kvm_inode != now.kvm_inode, "KVM has been loaded again"),
            (self.kernel != now.kernel, "its kernel has changed"),
            (self.guest_init != now.guest_init, "guest-init has changed"),
        ];
        match changes.into_iter().find(|(has_changed, _)| *has_changed) {
            Some((_, cause)) => Err(Error::Failed(cause.into())),
            None => Ok(()),
        }
    }
}

fn stamp(path: &Path) -> Result<Stamp> {
    let file = fs::metadata(path).context(format_args!("cannot examine {}", path.display()))?;
    Ok((file.dev(), file.ino(), file.ctime(), file.ctime_nsec()))
}
