//! Turns `linux.resources` into writes to the host's cgroup files.

use oci_spec::runtime::{LinuxBlockIo, LinuxResources};
use runxc_error::{Error, Result};
use runxc_protocol::Limit;
use runxc_spec::{Limits, items};

/// The host's threads are the monitor's and the proxies', which the guest cannot add to. The
/// container's own limit is for its processes, in the guest.
const HOST_TASKS: u64 = 1024;

/// The limits of a container, as they apply to the host's side of it.
pub struct HostLimits<'a> {
    pub resources: &'a LinuxResources,
    pub limits: &'a Limits,
    /// In bytes. The guest enforces its limit itself. The host's stops a guest that does not.
    pub memory: Option<u64>,
}

#[derive(Debug)]
pub struct Setting {
    pub file: String,
    pub value: String,
    /// Whether a host that lacks the file may go without.
    pub optional: bool,
}

#[derive(Default)]
struct Settings(Vec<Setting>);

impl Settings {
    fn set(&mut self, file: &str, value: Option<impl ToString>) {
        self.0.extend(value.map(|value| Setting {
            file: file.to_owned(),
            value: value.to_string(),
            optional: false,
        }));
    }

    fn try_set(&mut self, file: &str, value: Option<impl ToString>) {
        let first = self.0.len();
        self.set(file, value);
        self.0[first..]
            .iter_mut()
            .for_each(|setting| setting.optional = true);
    }
}

impl HostLimits<'_> {
    fn tasks(&self) -> Option<Limit> {
        self.limits.pids.map(|limit| match limit {
            Limit::At(count) => Limit::At(count.max(HOST_TASKS)),
            Limit::Unlimited => Limit::Unlimited,
        })
    }

    /// The spec counts memory and swap together.
    fn swap(&self) -> Result<Option<Limit>> {
        let swap = self.resources.memory().and_then(|memory| memory.swap());
        match (swap, self.limits.memory_bytes()) {
            (Some(-1), _) => Ok(Some(Limit::Unlimited)),
            (Some(both @ 1..), Some(memory)) => match (both as u64).checked_sub(memory) {
                Some(swap) => Ok(Some(Limit::At(swap))),
                None => Err(Error::invalid(
                    "linux.resources.memory.swap",
                    "it is below the limit",
                )),
            },
            _ => Ok(None),
        }
    }

    pub(super) fn settings(&self, v2: bool) -> Result<Vec<Setting>> {
        let mut all = Settings::default();
        let cpu = self.resources.cpu().clone().unwrap_or_default();
        let listed = |list: &Option<String>| list.clone().filter(|list| !list.is_empty());
        all.set("cpuset.cpus", listed(cpu.cpus()));
        all.set("cpuset.mems", listed(cpu.mems()));
        all.set("cpu.idle", cpu.idle());
        all.try_set("pids.max", self.tasks().map(|limit| text(limit, "max")));
        if cpu.realtime_runtime().is_some_and(|runtime| runtime != 0) {
            let field = "linux.resources.cpu.realtimeRuntime";
            return Err(Error::refused(field, "vCPUs are not real-time threads"));
        }
        if v2 {
            self.add_v2(&mut all)?;
        } else {
            self.add_v1(&mut all)?;
        }
        if let Some(io) = self.resources.block_io() {
            add_block_io(&mut all, io, v2);
        }
        for pages in items(self.resources.hugepage_limits()) {
            let size: String = pages
                .page_size()
                .chars()
                .filter(char::is_ascii_alphanumeric)
                .collect();
            let name = if v2 { "max" } else { "limit_in_bytes" };
            all.try_set(&format!("hugetlb.{size}.{name}"), Some(pages.limit()));
        }
        Ok(all.0)
    }

    fn reservation(&self) -> Option<i64> {
        let memory = self.resources.memory().as_ref()?;
        memory.reservation().filter(|&bytes| bytes > 0)
    }

    fn add_v2(&self, all: &mut Settings) -> Result<()> {
        let Limits {
            cpu_quota,
            cpu_period,
            cpu_weight,
            ..
        } = *self.limits;
        all.set("memory.max", self.memory);
        all.try_set(
            "memory.swap.max",
            self.swap()?.map(|limit| text(limit, "max")),
        );
        all.set("memory.low", self.reservation());
        all.set("cpu.weight", cpu_weight);
        all.set(
            "cpu.max",
            cpu_quota.map(|quota| match cpu_period {
                Some(period) => format!("{} {period}", text(quota, "max")),
                None => text(quota, "max"),
            }),
        );
        all.set(
            "cpu.max.burst",
            self.resources.cpu().as_ref().and_then(|cpu| cpu.burst()),
        );
        for (file, value) in self.resources.unified().iter().flatten() {
            if !["memory.max", "memory.oom.group", "pids.max", "cpu.max"].contains(&file.as_str()) {
                all.set(file, Some(value));
            }
        }
        Ok(())
    }

    fn add_v1(&self, all: &mut Settings) -> Result<()> {
        if self.resources.unified().iter().flatten().next().is_some() {
            return Err(Error::refused(
                "linux.resources.unified",
                "this host has cgroup v1",
            ));
        }
        all.set("memory.limit_in_bytes", self.memory);
        let both = self
            .swap()?
            .zip(self.memory)
            .map(|(swap, memory)| match swap {
                Limit::At(swap) => swap.saturating_add(memory).to_string(),
                Limit::Unlimited => "-1".to_owned(),
            });
        all.try_set("memory.memsw.limit_in_bytes", both);
        all.set("memory.soft_limit_in_bytes", self.reservation());
        let swappiness = self
            .resources
            .memory()
            .and_then(|memory| memory.swappiness());
        all.set(
            "memory.swappiness",
            swappiness.filter(|&percent| percent <= 100),
        );
        let shares = self.resources.cpu().as_ref().and_then(|cpu| cpu.shares());
        all.set("cpu.shares", shares.filter(|&shares| shares > 0));
        all.set("cpu.cfs_period_us", self.limits.cpu_period);
        all.set(
            "cpu.cfs_quota_us",
            self.limits.cpu_quota.map(|quota| text(quota, "-1")),
        );
        Ok(())
    }

    /// The same limits as properties of a systemd unit.
    pub(super) fn unit_properties(&self, v2: bool) -> Vec<(&'static str, u64)> {
        let number = |limit| match limit {
            Limit::At(value) => value,
            Limit::Unlimited => u64::MAX,
        };
        let period = self.limits.cpu_period.unwrap_or(100_000).max(1);
        let per_second = |quota: u64| quota.saturating_mul(1_000_000).div_ceil(period);
        let quota = self.limits.cpu_quota.map(|quota| match quota {
            Limit::At(quota) => per_second(quota),
            Limit::Unlimited => u64::MAX,
        });
        let properties = [
            (if v2 { "MemoryMax" } else { "MemoryLimit" }, self.memory),
            (
                "MemorySwapMax",
                self.swap().ok().flatten().filter(|_| v2).map(number),
            ),
            ("CPUWeight", self.limits.cpu_weight.filter(|_| v2)),
            ("CPUQuotaPerSecUSec", quota),
            ("CPUQuotaPeriodUSec", self.limits.cpu_period),
            ("TasksMax", self.tasks().map(number)),
        ];
        properties
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }
}

fn add_block_io(all: &mut Settings, io: &LinuxBlockIo, v2: bool) {
    let weights = if v2 {
        "io.bfq.weight"
    } else {
        "blkio.bfq.weight"
    };
    all.set(weights, io.weight().filter(|&weight| weight > 0));
    for device in items(io.weight_device()) {
        let file = if v2 {
            weights
        } else {
            "blkio.bfq.weight_device"
        };
        let line = |weight| format!("{}:{} {weight}", device.major(), device.minor());
        all.set(file, device.weight().map(line));
    }
    let throttles = [
        (io.throttle_read_bps_device(), "rbps", "read_bps"),
        (io.throttle_write_bps_device(), "wbps", "write_bps"),
        (io.throttle_read_iops_device(), "riops", "read_iops"),
        (io.throttle_write_iops_device(), "wiops", "write_iops"),
    ];
    for (devices, v2_key, v1_name) in throttles {
        for device in items(devices) {
            let (number, rate) = (
                format!("{}:{}", device.major(), device.minor()),
                device.rate(),
            );
            match v2 {
                true => all.set("io.max", Some(format!("{number} {v2_key}={rate}"))),
                false => all.set(
                    &format!("blkio.throttle.{v1_name}_device"),
                    Some(format!("{number} {rate}")),
                ),
            }
        }
    }
}

fn text(limit: Limit, unlimited: &str) -> String {
    match limit {
        Limit::At(value) => value.to_string(),
        Limit::Unlimited => unlimited.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_get_the_limits_with_room_for_the_vm() {
        let resources = serde_json::from_value(serde_json::json!({
            "memory": {"limit": 64 << 20, "swap": 96 << 20},
            "cpu": {"quota": 50_000, "period": 100_000, "shares": 1024},
            "pids": {"limit": 5},
        }));
        let resources = &resources.unwrap();
        let limits = &Limits::parse(resources).unwrap();
        let vm = runxc_spec::VmSize::for_limits(limits, &runxc_spec::Settings::default());
        let host = HostLimits {
            resources,
            limits,
            memory: Some(vm.host_memory()),
        };
        let lines = |v2| {
            let settings = host.settings(v2).unwrap().into_iter();
            settings
                .map(|s| format!("{}={};", s.file, s.value))
                .collect::<String>()
        };
        let (memory, swap) = (vm.host_memory(), 32 << 20);
        assert_eq!(
            lines(true),
            format!(
                "pids.max=1024;memory.max={memory};memory.swap.max={swap};cpu.weight=100;cpu.max=50000 100000;"
            )
        );
        assert_eq!(
            lines(false),
            format!(
                "pids.max=1024;memory.limit_in_bytes={memory};memory.memsw.limit_in_bytes={};\
                 cpu.shares=1024;cpu.cfs_period_us=100000;cpu.cfs_quota_us=50000;",
                memory + swap
            )
        );
    }
}
