//! A container's counters in the guest, in the form of a host's cgroup v2.

use containerd_shim::protos::cgroups_v2::metrics::Metrics;
use runxc_lifecycle::Stats;

pub fn from(stats: &Stats) -> Metrics {
    let micros = |time: std::time::Duration| time.as_micros().try_into().unwrap_or(u64::MAX);
    let mut metrics = Metrics::new();
    let pids = metrics.pids.mut_or_insert_default();
    pids.current = stats.pids_current;
    pids.limit = stats.pids_limit.unwrap_or(u64::MAX);

    let cpu = metrics.cpu.mut_or_insert_default();
    cpu.user_usec = micros(stats.cpu_user);
    cpu.system_usec = micros(stats.cpu_system);
    cpu.usage_usec = cpu.user_usec.saturating_add(cpu.system_usec);
    cpu.nr_periods = stats.cpu_periods;
    cpu.nr_throttled = stats.cpu_throttled_periods;
    cpu.throttled_usec = micros(stats.cpu_throttled);

    let memory = metrics.memory.mut_or_insert_default();
    memory.usage = stats.memory_current;
    memory.max_usage = stats.memory_peak;
    memory.usage_limit = stats.memory_limit.unwrap_or(u64::MAX);
    memory.anon = stats.memory_anonymous;
    memory.file = stats.memory_cache;
    memory.inactive_file = stats.memory_inactive_cache;
    memory.pgfault = stats.page_faults;
    memory.pgmajfault = stats.major_page_faults;
    metrics.memory_events.mut_or_insert_default().oom_kill = stats.oom_kills;
    metrics
}
