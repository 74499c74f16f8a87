//! How CRI-O describes a pod.

use std::collections::BTreeMap;

use runxc_error::{Error, Result};
use serde::Deserialize;

use crate::Namespaces;

const MANAGER: &str = "io.container.manager";
const CONTAINER_TYPE: &str = "io.kubernetes.cri-o.ContainerType";
const RESOURCES: &str = "io.kubernetes.cri-o.PodLinuxResources";

type Annotations = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodResources {
    pub cpu_period: i64,
    pub cpu_quota: i64,
    pub memory_limit_in_bytes: i64,
}

/// Whether this is a pod's infra container. CRI-O makes its namespaces beforehand and keeps them
/// as files. That is the proof: under podman, an image could bring the annotations.
pub fn starts_pod(annotations: &Annotations, namespaces: &Namespaces) -> bool {
    let says = |key: &str, value: &str| annotations.get(key).is_some_and(|it| it == value);
    let is_pinned = namespaces
        .uts
        .as_ref()
        .is_some_and(|path| !path.starts_with("/proc"));
    is_pinned && says(MANAGER, "cri-o") && is_infra(annotations)
}

/// Podman marks its pods' infra containers in the same way.
pub fn is_infra(annotations: &Annotations) -> bool {
    annotations
        .get(CONTAINER_TYPE)
        .is_some_and(|it| it == "sandbox")
}

pub fn pod_resources(annotations: &Annotations) -> Result<Option<PodResources>> {
    // A kubelet that sends none makes it `null`.
    let text = annotations.get(RESOURCES).map_or("null", String::as_str);
    serde_json::from_str(text)
        .map_err(|error| Error::invalid(format!("annotation {RESOURCES}"), error))
}
