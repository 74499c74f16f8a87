//! What is particular to the kubelet's pods.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use runxc_error::Result;
use runxc_sandbox::pod_limits;
use runxc_spec::{Plan, Settings};

/// Makes it the plan of a pod's first container, whose VM the others join.
pub fn size_pod(plan: &mut Plan, settings: &Settings) -> Result<()> {
    plan.size_for_pod()?;
    let given = plan.cgroups_path.as_deref().and_then(pod_limits);
    if let Some((sums, given)) = plan.pod.as_mut().zip(given) {
        sums.leave_room(given, &plan.annotations, settings);
    }
    Ok(())
}

/// Whether containerd has made it for a pod, after the first.
pub fn is_workload(annotations: &BTreeMap<String, String>) -> bool {
    let kind = annotations.get("io.kubernetes.cri.container-type");
    kind.is_some_and(|kind| kind == "container")
}

/// A workload's cgroup on the host holds only its proxy. If cAdvisor finds the container's ID in that
/// name, the kubelet reports those counters in place of the guest's. So the name has half of the ID.
pub fn cgroups_path(plan: &Plan, id: &str) -> Option<PathBuf> {
    let path = plan.cgroups_path.as_deref();
    let shortened = |path: &Path| {
        Some(format!(
            "{}{}",
            path.to_str()?.strip_suffix(id)?,
            id.get(..32)?
        ))
    };
    let shortened = path
        .filter(|_| is_workload(&plan.annotations))
        .and_then(shortened);
    shortened.map(PathBuf::from).or(path.map(Path::to_owned))
}
