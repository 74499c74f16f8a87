//! File systems in memory that several containers mount, such as a pod's /dev/shm.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};
use runxc_protocol::{Mount, MountSource};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::sys;

static BY_KEY: Mutex<BTreeMap<String, Weak<Tmpfs>>> = Mutex::new(BTreeMap::new());

/// One container's hold on them. Each lasts while any container holds it.
pub struct SharedTmpfs(BTreeMap<String, Arc<Tmpfs>>);

struct Tmpfs(PathBuf);

impl SharedTmpfs {
    pub fn for_mounts(mounts: &[Mount]) -> Result<Self> {
        let mut all = sys::lock(&BY_KEY);
        all.retain(|_, tmpfs| tmpfs.strong_count() > 0);
        let mut held = BTreeMap::new();
        for mount in mounts {
            if let MountSource::SharedTmpfs { key, size } = &mount.source {
                let tmpfs = match all.get(key).and_then(Weak::upgrade) {
                    Some(tmpfs) => tmpfs,
                    None => Arc::new(Tmpfs::create(*size).context("create a shared tmpfs")?),
                };
                all.insert(key.clone(), Arc::downgrade(&tmpfs));
                held.insert(key.clone(), tmpfs);
            }
        }
        Ok(Self(held))
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        self.0.get(key).map(|tmpfs| tmpfs.0.clone())
    }
}

impl Tmpfs {
    fn create(size: Option<u64>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let tmpfs = Self(format!("/tmpfs-{}", NEXT.fetch_add(1, Ordering::Relaxed)).into());
        let size = size.map(|size| format!(",size={size}")).unwrap_or_default();
        let data = CString::new(format!("mode=1777{size}"))?;
        fs::create_dir(&tmpfs.0)?;
        mount(
            "shm",
            &tmpfs.0,
            "tmpfs",
            MountFlags::empty(),
            data.as_c_str(),
        )?;
        Ok(tmpfs)
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        // It fails if the mount did. Any other failure shows in the next step.
        let _ = unmount(&self.0, UnmountFlags::DETACH);
        crate::sys::log_failure("remove a shared tmpfs", fs::remove_dir(&self.0));
    }
}
