//! Whether two hosts see the same root and volumes, and not two copies of them.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use runxc_error::{Context, Error, Result};
use runxc_spec::Plan;
use serde::{Deserialize, Serialize};

/// Engines write these anew on each host.
const PER_HOST: [&str; 4] = [
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/.containerenv",
];

/// By the path in the container.
#[derive(Debug, Serialize, Deserialize)]
pub struct Storage(BTreeMap<String, Mark>);

/// A network file system shows every host the same inode numbers, but not the same device.
#[derive(Debug, Serialize, Deserialize)]
struct Mark {
    inode: u64,
    born: Option<SystemTime>,
}

impl Storage {
    pub fn of(plan: &Plan) -> Result<Self> {
        let all = plan.volumes().chain([("/", plan.rootfs.path.as_path())]);
        let mark = |(place, source): (&str, &Path)| {
            let metadata = source.metadata();
            let metadata = metadata.context(format_args!("cannot use {}", source.display()))?;
            let (inode, born) = (metadata.ino(), metadata.created().ok());
            Ok((place.to_owned(), Mark { inode, born }))
        };
        let shared = all.filter(|(place, _)| !PER_HOST.contains(place));
        shared.map(mark).collect::<Result<_>>().map(Self)
    }

    pub fn check_against(&self, source: &Self) -> Result<()> {
        for (place, theirs) in &source.0 {
            let is_same = |ours: &Mark| {
                ours.inode == theirs.inode && ours.born.zip(theirs.born).is_none_or(|(a, b)| a == b)
            };
            if !self.0.get(place).is_some_and(is_same) {
                return Err(Error::Failed(format!(
                    "the container's {place} is not the same storage on both hosts; \
                     a copy would miss its writes"
                )));
            }
        }
        Ok(())
    }
}
