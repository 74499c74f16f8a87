//! What a client is told about a file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use runxc_protocol::Accounts;
use runxc_protocol::agent::Entry;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fsetxattr, getxattr, listxattr, removexattr};

/// A client's metadata are the extended attributes whose names start with this.
const PREFIX: &str = "user.e2b.";
/// Linux's, for a value and for the list of names.
const MAX_ATTRIBUTE: usize = 64 << 10;

pub fn describe(path: &Path, accounts: &Accounts) -> Result<Box<Entry>> {
    let own = fs::symlink_metadata(path).with_context(|| path.display().to_string())?;
    let link_target = own.is_symlink().then(|| fs::read_link(path)).transpose()?;
    let target = link_target.as_ref().and_then(|_| fs::metadata(path).ok());
    Ok(Box::new(Entry {
        path: path.display().to_string(),
        mode: target.as_ref().unwrap_or(&own).mode(),
        size: own.len(),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified: (own.modified()?.duration_since(UNIX_EPOCH)).unwrap_or_default(),
        link_target: link_target.map(|target| target.display().to_string()),
        metadata: metadata(path),
    }))
}

/// None on a file system without extended attributes.
fn metadata(path: &Path) -> BTreeMap<String, String> {
    let mut names = Vec::with_capacity(MAX_ATTRIBUTE);
    let _ = listxattr(path, spare_capacity(&mut names));
    let pair = |name: &[u8]| {
        let key = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?;
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
        getxattr(path, name, spare_capacity(&mut value)).ok()?;
        Some((key.to_owned(), String::from_utf8_lossy(&value).into()))
    };
    names.split(|&byte| byte == 0).filter_map(pair).collect()
}

pub fn replace_metadata(file: &File, path: &Path, new: &BTreeMap<String, String>) -> Result<()> {
    for key in metadata(path).keys() {
        removexattr(path, format!("{PREFIX}{key}"))?;
    }
    new.iter().try_for_each(|(key, value)| {
        let (name, flags) = (format!("{PREFIX}{key}"), XattrFlags::empty());
        fsetxattr(file, name, value.as_bytes(), flags).with_context(|| format!("set {key:?}"))
    })
}
