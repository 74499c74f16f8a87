//! A parent for containers' cgroups, such as an engine makes for a pod.

use std::path::PathBuf;

use crate::{Run, sh, unique_name};

/// It has a memory limit and no swap. It needs cgroup v2.
pub struct LimitedCgroup {
    /// Its path in the hierarchy.
    pub name: String,
}

impl LimitedCgroup {
    pub fn create(mib: u64) -> Self {
        let name = format!("/pod{}", unique_name());
        let cgroup = Self { name };
        let script = r#"echo +memory >/sys/fs/cgroup/cgroup.subtree_control
            mkdir "$1"; echo "$2"M >"$1/memory.max"; echo 0 >"$1/memory.swap.max""#;
        sh(script).arg(cgroup.dir()).arg(mib.to_string()).run().ok();
        cgroup
    }

    pub fn dir(&self) -> PathBuf {
        format!("/sys/fs/cgroup{}", self.name).into()
    }
}

impl Drop for LimitedCgroup {
    fn drop(&mut self) {
        // A panic here would hide the test's own.
        let _ = sh(r#"find "$1" -type d -delete"#).arg(self.dir()).run();
    }
}
