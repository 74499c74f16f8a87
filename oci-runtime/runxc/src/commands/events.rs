use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use runxc_lifecycle::{Runtime, Stats};
use serde_json::{Value, json};

use super::print;

#[derive(Args)]
pub struct Events {
    /// Time between two reports
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Report once, and exit
    #[arg(long)]
    stats: bool,
    id: String,
}

impl Events {
    pub fn run(self, runtime: &Runtime) -> Result<()> {
        ensure!(!self.interval.is_zero(), "--interval must be above zero");
        let container = runtime.open(&self.id)?;
        let report = |stats: &Stats| {
            print(json!({"type": "stats", "id": self.id, "data": in_runc_form(stats)}))
        };
        let mut last = container.stats()?;
        if self.stats {
            return report(&last);
        }
        while !container.stops_within(self.interval) {
            let stats = match container.stats() {
                Err(_) if container.stops_within(Duration::from_secs(1)) => break,
                stats => stats?,
            };
            if stats.oom_kills > last.oom_kills {
                print(json!({"type": "oom", "id": self.id}))?;
            }
            report(&stats)?;
            last = stats;
        }
        Ok(())
    }
}

fn in_runc_form(stats: &Stats) -> Value {
    let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    let (user, kernel) = (nanos(stats.cpu_user), nanos(stats.cpu_system));
    json!({
        "cpu": {
            "usage": {"total": user.saturating_add(kernel), "user": user, "kernel": kernel},
            "throttling": {
                "periods": stats.cpu_periods,
                "throttledPeriods": stats.cpu_throttled_periods,
                "throttledTime": nanos(stats.cpu_throttled),
            },
        },
        "memory": {
            "cache": stats.memory_cache,
            "usage": {
                "usage": stats.memory_current,
                "max": stats.memory_peak,
                "limit": stats.memory_limit.unwrap_or(u64::MAX),
                "failcnt": stats.oom_kills,
            },
        },
        "pids": {"current": stats.pids_current, "limit": stats.pids_limit.unwrap_or(0)},
    })
}
