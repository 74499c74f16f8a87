//! Splits `mounts` between the host, which holds the volumes, and the guest kernel.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use oci_spec::runtime::{Linux, LinuxIdMapping, Mount};
use runxc_error::{Context, Error, Result};
use runxc_protocol::{self as protocol, MountSource};
use runxc_sys::mount::Depth;
use serde::{Deserialize, Serialize};

use crate::devices::{Devices, NO_DEVICES};
use crate::items;

/// The options that are not passed to a file system as data.
#[rustfmt::skip]
pub const MOUNT_OPTIONS: [&str; 37] = [
    "async", "atime", "bind", "defaults", "dev", "diratime", "dirsync", "exec", "idmap", "noatime",
    "nodev", "nodiratime", "noexec", "norelatime", "nostrictatime", "nosuid", "nosymfollow",
    "private", "rbind", "relatime", "ridmap", "rnodev", "rnoexec", "rnosuid", "ro", "rprivate", "rro",
    "rshared", "rslave", "runbindable", "rw", "shared", "slave", "strictatime", "suid", "sync",
    "tmpcopyup",
];

const GUEST_TYPES: [&str; 7] = [
    "proc", "sysfs", "tmpfs", "devpts", "mqueue", "cgroup", "cgroup2",
];

/// The host's part in a mount, whose destination the guest's part has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostMount {
    Volume {
        source: PathBuf,
        depth: Depth,
        read_only: Option<Depth>,
        /// Whether what the host mounts there later appears too.
        follows_host: bool,
        id_map: Option<IdMap>,
    },
    /// Hides what lies under a file system of the guest, and takes the mount points in it.
    Cover,
    /// A mount point whose content the guest copies, and so must see.
    Directory,
}

/// The IDs that a volume's files are to show.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdMap {
    pub uids: Vec<LinuxIdMapping>,
    pub gids: Vec<LinuxIdMapping>,
    pub depth: Depth,
}

impl IdMap {
    /// Without mappings of its own, a mount takes the container's.
    fn of(entry: &Entry, mount: &Mount, linux: &Linux) -> Result<Option<Self>> {
        let option = entry.last_of(&["idmap", "ridmap"]);
        let (uids, gids) = match (items(mount.uid_mappings()), items(mount.gid_mappings())) {
            ([], []) if option.is_none() => return Ok(None),
            ([], []) => (items(linux.uid_mappings()), items(linux.gid_mappings())),
            own => own,
        };
        if uids.is_empty() || gids.is_empty() {
            return Err(Error::invalid(
                &entry.field,
                "mapping IDs takes both uidMappings and gidMappings",
            ));
        }
        let depth = if option == Some("ridmap") {
            Depth::Recursive
        } else {
            Depth::Top
        };
        Ok(Some(Self {
            uids: uids.into(),
            gids: gids.into(),
            depth,
        }))
    }
}

#[derive(Default)]
pub struct Mounts {
    pub host: Vec<HostMount>,
    pub guest: Vec<protocol::Mount>,
    pub devices: Devices,
    /// Files that /dev/null is bound over.
    pub masked: Vec<String>,
}

/// Whether a file system is a window on the host's kernel, which no monitor may hold.
pub fn is_host_interface(fs_type: &str) -> bool {
    INTERFACES.iter().any(|(name, _)| *name == fs_type)
}

const INTERFACES: [(&str, libc::c_long); 14] = [
    ("proc", libc::PROC_SUPER_MAGIC),
    ("sysfs", libc::SYSFS_MAGIC),
    ("cgroup", libc::CGROUP_SUPER_MAGIC),
    ("cgroup2", libc::CGROUP2_SUPER_MAGIC),
    ("devpts", libc::DEVPTS_SUPER_MAGIC),
    ("debugfs", libc::DEBUGFS_MAGIC),
    ("tracefs", libc::TRACEFS_MAGIC),
    ("securityfs", libc::SECURITYFS_MAGIC),
    ("selinuxfs", libc::SELINUX_MAGIC),
    ("bpf", libc::BPF_FS_MAGIC),
    ("nsfs", libc::NSFS_MAGIC),
    ("mqueue", 0x1980_0202),
    ("binfmt_misc", 0x4249_4e4d),
    // It has tmpfs's magic number, so only the mount table tells it apart.
    ("devtmpfs", 0),
];

impl Mounts {
    pub fn split(mounts: &[Mount], linux: &Linux, bundle: &Path, devices: Devices) -> Result<Self> {
        let mut split = Self {
            devices,
            ..Self::default()
        };
        for (index, mount) in mounts.iter().enumerate() {
            let destination = Path::new("/").join(mount.destination());
            let mut entry = Entry {
                id_map: None,
                field: format!("mounts[{index}] ({})", destination.display()),
                destination,
                options: items(mount.options()),
            };
            if entry.destination.parent().is_none() {
                return Err(Error::invalid(entry.field, "the root is not a mount point"));
            }
            entry.id_map = IdMap::of(&entry, mount, linux)?;
            let fs_type = mount.typ().as_deref().unwrap_or_default();
            let source = mount.source().clone().unwrap_or_default();
            if fs_type == "bind" || entry.last_of(&["bind", "rbind"]).is_some() {
                if source.as_os_str().is_empty() {
                    return Err(Error::invalid(entry.field, "it has no source"));
                }
                split.add_bind(&entry, bundle.join(source))?;
            } else if entry.id_map.is_some() {
                return Err(Error::invalid(entry.field, "only a bind mount can map IDs"));
            } else if GUEST_TYPES.contains(&fs_type) {
                split.add_in_guest(&entry, kernel(fs_type, &source.to_string_lossy()));
            } else {
                let reason =
                    format!("the guest cannot mount {fs_type:?}; mount it on the host and bind it");
                return Err(Error::refused(entry.field, reason));
            }
        }
        Ok(split)
    }

    pub fn make_volumes_synchronous(&mut self) {
        let is_volume = |mount: &&mut protocol::Mount| mount.source == MountSource::Volume;
        let volumes = self.guest.iter_mut().filter(is_volume);
        volumes.for_each(|mount| mount.options.push("sync".into()));
    }

    fn add_in_guest(&mut self, entry: &Entry, source: MountSource) {
        self.host.push(match entry.last_of(&["tmpcopyup"]) {
            Some(_) => HostMount::Directory,
            None => HostMount::Cover,
        });
        let mut mount = entry.for_guest(source);
        mount
            .options
            .retain(|option| option != "bind" && option != "rbind");
        self.guest.push(mount);
    }

    fn add_bind(&mut self, entry: &Entry, source: PathBuf) -> Result<()> {
        let what = format!("cannot use {} for {}", source.display(), entry.field);
        let metadata = fs::metadata(&source).context(&what)?;
        let file_system = rustix::fs::statfs(&source).context(&what)?;
        let (kind, destination) = (metadata.file_type(), entry.destination.to_string_lossy());

        if kind.is_char_device() || kind.is_block_device() {
            if destination.starts_with("/dev/") {
                let source = (&*source, entry.last_of(&["ro", "rw"]) == Some("ro"));
                return (self.devices).add_bound(&destination, source, &entry.field);
            }
            if source != Path::new("/dev/null") {
                return Err(Error::refused(&entry.field, NO_DEVICES));
            }
            self.masked.push(destination.into());
            return Ok(());
        }
        if source == Path::new("/dev") {
            if !self.devices.is_privileged {
                return Err(Error::refused(&entry.field, NO_DEVICES));
            }
            self.add_in_guest(entry, kernel("devtmpfs", "devtmpfs"));
            return Ok(());
        }
        if let Some((name, _)) = INTERFACES
            .iter()
            .find(|(_, magic)| *magic == file_system.f_type)
        {
            // Without the right to mount these, an engine binds the host's.
            let fs_type = match &*destination {
                "/sys" if source == entry.destination => "sysfs",
                "/sys/fs/cgroup" if source == entry.destination => "cgroup",
                _ => {
                    let reason = format!(
                        "{} is the host kernel's {name}, and the container has another kernel",
                        source.display()
                    );
                    return Err(Error::refused(&entry.field, reason));
                }
            };
            self.add_in_guest(entry, kernel(fs_type, fs_type));
            return Ok(());
        }
        if destination == "/dev/shm" && is_engines_shm(&source) {
            let size = file_system.f_blocks * file_system.f_bsize as u64;
            let in_memory = file_system.f_type == libc::TMPFS_MAGIC;
            let shared = MountSource::SharedTmpfs {
                key: source.to_string_lossy().into_owned(),
                size: in_memory.then_some(size),
            };
            self.add_in_guest(entry, shared);
            return Ok(());
        }
        let propagation = entry.last_of(&[
            "private", "rprivate", "slave", "rslave", "shared", "rshared",
        ]);
        if propagation.is_some_and(|option| option.ends_with("shared")) {
            log::warn!(
                "{}: mounts made inside a VM do not propagate to the host",
                entry.field
            );
        }
        self.host.push(HostMount::Volume {
            source,
            depth: entry
                .last_of(&["rbind"])
                .map_or(Depth::Top, |_| Depth::Recursive),
            read_only: match (entry.last_of(&["rro", "rrw"]), entry.last_of(&["ro", "rw"])) {
                (Some("rro"), _) => Some(Depth::Recursive),
                (_, Some("ro")) => Some(Depth::Top),
                _ => None,
            },
            follows_host: propagation.is_some_and(|option| !option.ends_with("private")),
            id_map: entry.id_map.clone(),
        });
        self.guest.push(entry.for_guest(MountSource::Volume));
        Ok(())
    }
}

struct Entry<'a> {
    field: String,
    destination: PathBuf,
    options: &'a [String],
    id_map: Option<IdMap>,
}

impl Entry<'_> {
    fn last_of(&self, wanted: &[&str]) -> Option<&str> {
        let mut options = self.options.iter().map(String::as_str);
        options.rfind(|option| wanted.contains(option))
    }

    fn for_guest(&self, source: MountSource) -> protocol::Mount {
        protocol::Mount {
            destination: self.destination.to_string_lossy().into_owned(),
            source,
            options: (self.options.iter())
                .filter(|it| !it.ends_with("idmap"))
                .cloned()
                .collect(),
        }
    }
}

fn kernel(fs_type: &str, source: &str) -> MountSource {
    MountSource::Kernel {
        fs_type: fs_type.trim_end_matches('2').to_owned(),
        source: source.to_owned(),
    }
}

/// Podman, Docker and containerd each make a directory called `shm` for a container or a pod. Only
/// containers use it, so it is kept in the guest, where shared mappings cost nothing.
fn is_engines_shm(source: &Path) -> bool {
    let is_id = |name: &std::ffi::OsStr| {
        name.len() == 64 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
    };
    source.ends_with("shm") && source.iter().rev().take(3).any(is_id)
}
