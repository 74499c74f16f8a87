//! The cgroup that the kubelet makes for a pod, above those of its containers.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Result};
use runxc_spec::PodLimits;

use super::systemd::slice_path;
use super::{Cgroup, dirs, is_v2, write};

const MEMORY_LIMIT: [&str; 2] = ["memory.limit_in_bytes", "memory.max"];

/// The kubelet limits a pod only if each of its containers has a limit. `None` unless a container's
/// `cgroupsPath` lies in such a cgroup.
pub fn pod_limits(cgroups_path: &Path) -> Option<PodLimits> {
    let pod = Cgroup::at(&parent_of(cgroups_path)?)?;
    let read = |controller, files| limit_in(pod.dir(controller)?, files);
    Some(PodLimits {
        has_memory: read("memory", MEMORY_LIMIT)?.is_some(),
        has_cpu: read("cpu", ["cpu.cfs_quota_us", "cpu.max"]).is_none_or(|it| it.is_some()),
    })
}

/// `files` are its names in versions 1 and 2. `None` without the file, and `Some(None)` without a limit.
fn limit_in(dir: &Path, files: [&str; 2]) -> Option<Option<u64>> {
    let text = fs::read_to_string(dir.join(files[usize::from(is_v2())])).ok()?;
    let number = text.split_whitespace().next()?.parse().ok();
    // Version 1 writes "no limit" as -1, or as nearly 2^63.
    Some(number.filter(|&it| it < 1 << 62))
}

fn parent_of(path: &Path) -> Option<PathBuf> {
    let Some((slice, _)) = path.to_str()?.split_once(".slice:") else {
        let parent = path.parent()?;
        return parent
            .file_name()?
            .to_str()?
            .starts_with("pod")
            .then(|| parent.into());
    };
    slice.contains("-pod").then(|| slice_path(slice).into())
}

impl Cgroup {
    /// In bytes. The cgroup itself need not exist yet.
    pub fn parents_memory_limit(&self) -> Option<u64> {
        let own = match &self.scope {
            Some(scope) => &Self::at(&scope.path()?)?,
            None => self,
        };
        limit_in(own.dir("memory")?.parent()?, MEMORY_LIMIT)?
    }

    /// Its own and its parent's, as far as they have one.
    pub(crate) fn memory_limits(&self) -> impl Iterator<Item = u64> {
        let own = (self.dir("memory")).and_then(|dir| limit_in(dir, MEMORY_LIMIT)?);
        own.into_iter().chain(self.parents_memory_limit())
    }

    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            dirs: dirs(path).ok()?,
            ..Self::default()
        })
    }

    /// Confines this one to the CPUs that any of `others` may use.
    pub fn follow_cpus<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Result<()> {
        let file = |cgroup: &Self| Some(cgroup.dir("cpuset")?.join("cpuset.cpus"));
        let list = |cgroup: &Self| Some(fs::read_to_string(file(cgroup)?).ok()?.trim().to_owned());
        let lists: BTreeSet<_> = others.filter_map(list).collect();
        let (Some(own), Some(now)) = (file(self), list(self)) else {
            return Ok(());
        };
        // An empty list means all, but one that is in use cannot be emptied again.
        let all = match (lists.is_empty() || lists.contains(""), now.is_empty()) {
            (true, true) => return Ok(()),
            (true, false) => {
                let name = if is_v2() {
                    "../cpuset.cpus.effective"
                } else {
                    "../cpuset.cpus"
                };
                fs::read_to_string(own.with_file_name("").join(name))
                    .context("cannot read the pod's CPUs")?
            }
            // The kernel takes a list that names a CPU twice.
            (false, _) => Vec::from_iter(lists).join(","),
        };
        write(&own, &all)
    }
}

#[test]
fn a_pod_is_found_under_either_driver() {
    let parent = |path| parent_of(Path::new(path));
    assert_eq!(parent("/kubepods/pod1/c"), Some("/kubepods/pod1".into()));
    assert_eq!(
        parent("kubepods-burstable-pod1.slice:cri-containerd:c"),
        Some("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice".into())
    );
    assert_eq!(
        [parent("/k8s.io/c"), parent("system.slice:cri:c")],
        [None, None]
    );
}
