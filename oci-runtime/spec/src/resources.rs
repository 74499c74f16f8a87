//! `linux.resources`: the size of the VM, and the limits inside it.

use std::collections::BTreeMap;

use oci_spec::runtime::LinuxResources;
use runxc_error::{Error, Result};
use runxc_protocol::{Limit, Resources};
use serde::{Deserialize, Serialize};

use crate::values::MAX_VCPUS;
use crate::{Settings, cri_o};

const MIB: u64 = 1 << 20;
/// What a VM offers its containers when the first one has no limit.
const DEFAULT_MEMORY: u64 = 2048 * MIB;
const DEFAULT_MAX_VCPUS: u64 = 8;
const DEFAULT_PERIOD: u64 = 100_000;

/// The limits that concern the guest. `None` is "not given".
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub memory: Option<Limit>,
    pub pids: Option<Limit>,
    pub cpu_quota: Option<Limit>,
    pub cpu_period: Option<u64>,
    pub cpu_weight: Option<u64>,
    /// How many CPUs the cpuset has.
    cpuset: Option<u64>,
    oom_group: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmSize {
    pub vcpus: u8,
    /// The bytes that the containers can use together.
    pub capacity: u64,
}

/// Which limits every container of a pod has.
#[derive(Clone, Copy)]
pub struct PodLimits {
    pub has_memory: bool,
    pub has_cpu: bool,
}

impl Limits {
    pub fn parse(resources: &LinuxResources) -> Result<Self> {
        let mut limits = Self::default();
        if let Some(memory) = resources.memory() {
            limits.memory = limit("memory.limit", memory.limit())?;
            if memory.disable_oom_killer() == Some(true) {
                log::warn!("linux.resources.memory.disableOOMKiller has no effect in the guest");
            }
        }
        if let Some(pids) = resources.pids() {
            limits.pids = limit("pids.limit", Some(pids.limit().max(-1)))?;
        }
        if let Some(cpu) = resources.cpu() {
            limits.cpu_quota = limit("cpu.quota", cpu.quota())?;
            limits.cpu_period = cpu.period().filter(|&period| period > 0);
            limits.cpu_weight = cpu.shares().filter(|&shares| shares > 0).map(weight);
            limits.cpuset = count_cpus("cpu.cpus", cpu.cpus().as_deref().unwrap_or_default())?;
        }
        for (file, value) in resources.unified().iter().flatten() {
            limits.set_unified(file, value.trim())?;
        }
        Ok(limits)
    }

    /// Those of a container with `--memory` and `--cpus`.
    pub fn of_size(memory: Option<u64>, cpus: Option<u64>) -> Self {
        Self {
            memory: memory.map(Limit::At),
            cpuset: cpus,
            ..Self::default()
        }
    }

    /// The engine gives a pod's first container the sums of its containers' limits.
    pub fn of_pod(annotations: &BTreeMap<String, String>) -> Result<Self> {
        let of_containerd = |name: &str| {
            let key = format!("io.kubernetes.cri.sandbox-{name}");
            let parsed = annotations
                .get(&key)
                .map_or(Ok(0), |text| text.parse::<i64>());
            parsed.map_err(|error| Error::invalid(format!("annotation {key}"), error))
        };
        let sums = match cri_o::pod_resources(annotations)? {
            Some(sums) => [sums.memory_limit_in_bytes, sums.cpu_quota, sums.cpu_period],
            None => [
                of_containerd("memory")?,
                of_containerd("cpu-quota")?,
                of_containerd("cpu-period")?,
            ],
        };
        let [memory, quota, period] = sums.map(|sum| (sum > 0).then_some(sum.unsigned_abs()));
        Ok(Self {
            memory: memory.map(Limit::At),
            cpu_quota: quota.map(Limit::At),
            cpu_period: period,
            ..Self::default()
        })
    }

    /// For the sums of a pod in which some container has no limit. Those get what a container
    /// without limits would, or the CPUs that the pod has requested.
    pub fn leave_room(
        &mut self,
        pod: PodLimits,
        annotations: &BTreeMap<String, String>,
        settings: &Settings,
    ) {
        let usual = VmSize::for_limits(&Self::default(), settings);
        if !pod.has_memory {
            self.memory = self
                .memory_bytes()
                .map(|sum| Limit::At(sum.saturating_add(usual.capacity)));
        }
        if !pod.has_cpu {
            let shares = annotations.get("io.kubernetes.cri.sandbox-cpu-shares");
            let requested = shares
                .and_then(|text| text.parse().ok())
                .unwrap_or(0u64)
                .div_ceil(1024);
            let most = requested
                .max(self.cpus().unwrap_or(0))
                .max(usual.vcpus.into());
            (self.cpu_quota, self.cpuset) = (None, Some(most));
        }
    }

    fn set_unified(&mut self, file: &str, value: &str) -> Result<()> {
        let field = format!("unified[{file:?}]");
        let number = |text: &str| match text.parse() {
            _ if text == "max" => Ok(Some(-1)),
            Ok(number) => Ok(Some(number)),
            Err(_) => Err(invalid(&field, format!("{text:?} is not a number"))),
        };
        match file {
            "memory.max" => self.memory = limit(&field, number(value)?)?,
            "pids.max" => self.pids = limit(&field, number(value)?)?,
            "memory.oom.group" => self.oom_group = Some(value == "1"),
            "cpuset.cpus" => self.cpuset = count_cpus(&field, value)?,
            "cpu.max" => {
                let (quota, period) = value.split_once(' ').unwrap_or((value, "100000"));
                self.cpu_quota = limit(&field, number(quota)?)?;
                self.cpu_period = number(period)?.and_then(|period| period.try_into().ok());
            }
            _ if file.contains('/') || !file.contains('.') || file.starts_with('.') => {
                return Err(invalid(&field, "it is not the name of a cgroup file"));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn for_guest(&self) -> Resources {
        Resources {
            memory: self.memory,
            pids: self.pids,
            cpu_quota: self.cpu_quota,
            cpu_period: self.cpu_period,
            cpu_weight: self.cpu_weight,
            cpus: None,
            oom_group: self.oom_group,
        }
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        bound(self.memory)
    }

    /// How many CPUs the limits let the container keep busy.
    fn cpus(&self) -> Option<u64> {
        let period = self.cpu_period.unwrap_or(DEFAULT_PERIOD).max(1);
        let by_quota = bound(self.cpu_quota).map(|quota| quota.div_ceil(period));
        by_quota.into_iter().chain(self.cpuset).min()
    }
}

impl Settings {
    /// These, but a container without a memory limit gets at most `limit`.
    pub fn within(&self, limit: Option<u64>) -> Self {
        let usual = || VmSize::for_limits(&Limits::default(), self).capacity;
        Self {
            memory: limit.map(|limit| limit.min(usual())).or(self.memory),
            ..self.clone()
        }
    }
}

impl VmSize {
    pub fn for_limits(limits: &Limits, settings: &Settings) -> Self {
        let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        let system = rustix::system::sysinfo();
        Self::on_host(
            limits,
            settings,
            cpus.into(),
            system.totalram * u64::from(system.mem_unit),
        )
    }

    fn on_host(limits: &Limits, settings: &Settings, host_cpus: u64, host_memory: u64) -> Self {
        let vcpus = limits
            .cpus()
            .or(settings.vcpus)
            .unwrap_or(DEFAULT_MAX_VCPUS)
            .min(host_cpus);
        let default = settings
            .memory
            .unwrap_or(DEFAULT_MEMORY.min(host_memory / 2));
        let capacity = limits.memory_bytes().unwrap_or(default).min(host_memory);
        Self {
            vcpus: vcpus.clamp(1, MAX_VCPUS) as u8,
            capacity: capacity.next_multiple_of(2 * MIB),
        }
    }

    /// This size with the limits that are given, and at most `ceiling`.
    pub fn changed_by(self, limits: &Limits, ceiling: Self) -> Self {
        let most = Settings {
            memory: Some(ceiling.capacity),
            vcpus: Some(ceiling.vcpus.into()),
            ..Settings::default()
        };
        let wanted = Self::on_host(limits, &most, ceiling.vcpus.into(), ceiling.capacity);
        let names_cpus = limits.cpu_quota.is_some() || limits.cpuset.is_some();
        Self {
            vcpus: if names_cpus { wanted.vcpus } else { self.vcpus },
            capacity: limits.memory.map_or(self.capacity, |_| wanted.capacity),
        }
    }

    /// The size for these limits, as far as this host has it.
    pub fn at_most(vcpus: u64, memory: u64) -> Self {
        let settings = Settings {
            memory: Some(memory),
            vcpus: Some(vcpus),
            ..Settings::default()
        };
        Self::for_limits(&Limits::default(), &settings)
    }

    /// The guest's RAM: the capacity, the kernel and guest-init, and what grows with the size.
    pub fn ram(self) -> u64 {
        let overhead = 40 * MIB + self.capacity / 32 + u64::from(self.vcpus) * MIB;
        (self.capacity + overhead).next_multiple_of(2 * MIB)
    }

    /// The limit of the host's cgroup: the RAM, runxc's own processes, and the file server's
    /// record of each file in the guest's cache, which grows with the RAM.
    pub fn host_memory(self) -> u64 {
        (self.ram() + self.ram() / 4 + 32 * MIB).next_multiple_of(MIB)
    }

    /// Says what in `limits` is more than this VM has.
    pub fn shortfall(self, limits: &Limits) -> Option<(&'static str, String)> {
        let wanted = Self::for_limits(limits, &Settings::default());
        if limits.memory_bytes().is_some() && wanted.capacity > self.capacity {
            let reason = format!("the VM has room for {} MiB", self.capacity / MIB);
            return Some(("a higher memory limit", reason));
        }
        (limits.cpus().is_some() && wanted.vcpus > self.vcpus).then(|| {
            (
                "a higher CPU limit",
                format!("the VM has {} vCPU", self.vcpus),
            )
        })
    }
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("linux.resources.{field}"), problem)
}

fn bound(limit: Option<Limit>) -> Option<u64> {
    match limit? {
        Limit::At(value) => Some(value),
        Limit::Unlimited => None,
    }
}

fn limit(field: &str, value: Option<i64>) -> Result<Option<Limit>> {
    match value {
        None | Some(0) => Ok(None),
        Some(-1) => Ok(Some(Limit::Unlimited)),
        Some(value @ 1..) => Ok(Some(Limit::At(value as u64))),
        Some(value) => Err(invalid(field, format!("{value} is negative"))),
    }
}

/// Maps cgroup v1's shares onto v2's weights as runc 1.3 does: by the parabola, between their
/// logarithms, that joins the two minima, the two defaults and the two maxima.
fn weight(shares: u64) -> u64 {
    // The C library's functions would be one more library to load at each start.
    let doublings = libm::log2(shares.clamp(2, 262_144) as f64);
    let digits = (doublings - 1.0) * (doublings + 126.0) / 612.0;
    libm::ceil(libm::pow(10.0, digits)) as u64
}

fn count_cpus(field: &str, list: &str) -> Result<Option<u64>> {
    let mut cpus = std::collections::BTreeSet::new();
    for range in list
        .split(',')
        .map(str::trim)
        .filter(|range| !range.is_empty())
    {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.parse::<u16>(), last.parse::<u16>()) {
            (Ok(first), Ok(last)) if first <= last => cpus.extend(first..=last),
            _ => return Err(invalid(field, format!("{list:?} is not a list of CPUs"))),
        }
    }
    Ok(Some(cpus.len() as u64).filter(|&count| count > 0))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn size(resources: Value) -> (u8, u64) {
        let limits = Limits::parse(&serde_json::from_value(resources).unwrap()).unwrap();
        let size = VmSize::on_host(&limits, &Settings::default(), 16, 8192 * MIB);
        (size.vcpus, size.capacity / MIB)
    }

    #[test]
    fn a_parents_limit_only_lowers_the_default() {
        let settings = Settings {
            memory: Some(128 * MIB),
            ..Settings::default()
        };
        let mib = |own: Option<u64>, parents: Option<u64>| {
            let limits = Limits::of_size(own.map(|it| it * MIB), None);
            let settings = settings.within(parents.map(|it| it * MIB));
            VmSize::for_limits(&limits, &settings).capacity / MIB
        };
        assert_eq!(
            [None, Some(64), Some(256)].map(|it| mib(None, it)),
            [128, 64, 128]
        );
        assert_eq!(mib(Some(96), Some(64)), 96);
    }

    #[test]
    fn a_resize_changes_what_is_named_up_to_the_ceiling() {
        let [now, ceiling] = [(1, 128), (4, 1024)].map(|(vcpus, mib)| VmSize {
            vcpus,
            capacity: mib * MIB,
        });
        let resized = |resources| {
            let limits = Limits::parse(&serde_json::from_value(resources).unwrap()).unwrap();
            let size = now.changed_by(&limits, ceiling);
            (size.vcpus, size.capacity / MIB)
        };
        assert_eq!(resized(json!({"memory": {"limit": 512 * MIB}})), (1, 512));
        assert_eq!(resized(json!({"cpu": {"quota": 250_000}})), (3, 128));
        assert_eq!(
            resized(json!({"memory": {"limit": -1}, "cpu": {"quota": -1}})),
            (4, 1024)
        );
    }

    #[test]
    fn shares_become_the_weights_of_runc_and_crun() {
        let shares = [1, 2, 3, 102, 512, 1024, 2048, 262_144, u64::MAX];
        assert_eq!(
            shares.map(weight),
            [1, 1, 2, 17, 59, 100, 174, 10_000, 10_000]
        );
    }

    #[test]
    fn the_vm_follows_the_limits() {
        assert_eq!(size(json!({})), (8, 2048));
        assert_eq!(
            size(json!({"memory": {"limit": -1}, "cpu": {"quota": -1}})),
            (8, 2048)
        );
        assert_eq!(size(json!({"memory": {"limit": 64 * MIB}})), (8, 64));
        assert_eq!(size(json!({"memory": {"limit": i64::MAX}})), (8, 8192));
        assert_eq!(size(json!({"cpu": {"quota": 50_000}})).0, 1);
        assert_eq!(
            size(json!({"cpu": {"quota": 15_000, "period": 10_000}})).0,
            2
        );
        assert_eq!(size(json!({"cpu": {"quota": 9_000_000}})).0, 16);
        assert_eq!(
            size(json!({"cpu": {"quota": 900_000, "cpus": "0-1,1,7"}})).0,
            3
        );
        let unified = json!({"cpu.max": "200000 100000", "memory.max": "134217728"});
        assert_eq!(size(json!({"unified": unified})), (2, 128));
    }
}
