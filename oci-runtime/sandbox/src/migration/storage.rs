//! Whether two hosts see the same root and volumes, and not two copies of them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use runxc_error::{Context, Error, Result, printable};
use runxc_spec::{HostMount, Plan};
use serde::{Deserialize, Serialize};

/// Engines write these anew on each host.
const PER_HOST: [&str; 4] = [
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/.containerenv",
];
/// Those that no other machine can mount as such: ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlays.
const LOCAL: [u32; 7] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0x0102_1994,
    0x794c_7630,
];

/// By the path in the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Storage(BTreeMap<String, Tree>);

/// A network file system shows every host the same inode numbers, but not the same device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tree {
    inode: u64,
    born: Option<SystemTime>,
    /// The host's boot ID and the device, if it is local. Hosts from one disk image have the same
    /// inodes. The first release does not send it.
    #[serde(default)]
    disk: Option<(String, u64)>,
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(skip)]
    pub is_read_only: bool,
    /// A socket or a FIFO has no contents, and is each host's own.
    #[serde(skip)]
    is_special: bool,
}

impl Tree {
    fn at(source: &Path, is_read_only: bool) -> std::io::Result<Self> {
        let (about, kind) = (
            source.metadata()?,
            rustix::fs::statfs(source)?.f_type as u32,
        );
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(Self {
            inode: about.ino(),
            born: about.created().ok(),
            disk: LOCAL.contains(&kind).then_some((boot, about.dev())),
            path: source.canonicalize()?,
            is_special: !about.is_dir() && !about.is_file(),
            is_read_only,
        })
    }

    fn is(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
            a.is_none() || b.is_none() || a == b
        }
        // A copy that is only read does as well, and the first release took it.
        let is_one_disk = self.is_read_only || agree(&self.disk, &other.disk);
        self.inode == other.inode && agree(&self.born, &other.born) && is_one_disk
    }
}

fn not_shared(place: &str, advice: &str) -> Error {
    let place = printable(place);
    Error::Failed(format!(
        "the container's {place} is not the same storage on both hosts; {advice}"
    ))
}

impl Storage {
    pub fn of(plan: &Plan) -> Result<Self> {
        let read_only = plan.rootfs.mounts.iter().filter_map(|mount| match mount {
            HostMount::Volume { read_only, .. } => Some(read_only.is_some()),
            _ => None,
        });
        let is_fixed = plan.guest.read_only_root || plan.guest.private_root().is_some();
        let all = plan
            .volumes()
            .zip(read_only)
            .chain([(("/", &*plan.rootfs.path), is_fixed)]);
        let mark = |((place, source), is_read_only): ((&str, &Path), bool)| {
            let tree = Tree::at(source, is_read_only);
            Ok((
                place.to_owned(),
                tree.context(format_args!("cannot use {}", source.display()))?,
            ))
        };
        let shared = all.filter(|((place, _), _)| !PER_HOST.contains(place));
        shared.map(mark).collect::<Result<_>>().map(Self)
    }

    pub(super) fn tree(&self, place: &str) -> Option<&Tree> {
        self.0.get(place)
    }

    pub fn check_against(&self, source: &Self) -> Result<()> {
        let is_apart = |(place, theirs): &(&String, &Tree)| {
            !self.tree(place).is_some_and(|ours| ours.is(theirs))
        };
        let apart = source.0.iter().find(is_apart);
        apart.map_or(Ok(()), |(place, _)| {
            Err(not_shared(place, "send it with --copy-files"))
        })
    }

    /// Those of its trees that need a copy of the source's.
    pub(super) fn apart_from<'a>(&'a self, source: &'a Self) -> Result<Vec<(&'a str, &'a Tree)>> {
        let mut apart = Vec::new();
        for (place, theirs) in &source.0 {
            match self.tree(place) {
                Some(ours) if ours.is(theirs) || ours.is_special => {}
                // It may be the same after all, and a copy onto itself would undo writes.
                Some(ours) if ours.disk.is_some() || theirs.disk.is_some() => {
                    apart.push((&**place, ours))
                }
                _ => {
                    return Err(not_shared(
                        place,
                        "a copy needs a local file system on one of them",
                    ));
                }
            }
        }
        Ok(apart)
    }
}

#[test]
fn hosts_from_one_disk_image_share_nothing() {
    let storage = |more: &str| -> Storage {
        serde_json::from_str(&format!(r#"{{"/": {{"inode": 2, "born": null{more}}}}}"#)).unwrap()
    };
    let [remote, a, b] = ["", r#", "disk": ["a", 1]"#, r#", "disk": ["b", 1]"#].map(storage);
    assert!(a.check_against(&remote).is_ok() && a.check_against(&a).is_ok());
    assert!(a.check_against(&b).is_err());
    assert_eq!(
        [&a, &b].map(|other| a.apart_from(other).unwrap().len()),
        [0, 1]
    );
    let mut read_only = a.clone();
    read_only
        .0
        .values_mut()
        .for_each(|tree| tree.is_read_only = true);
    assert!(read_only.check_against(&b).is_ok());
}
