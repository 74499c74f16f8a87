use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use runxc_lifecycle::{Runtime, parse_size, read_resources};
use serde_json::{Value, json};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Update {
    /// Take the limits from this JSON file, or from stdin for `-`
    #[arg(short, long, value_name = "FILE")]
    resources: Option<PathBuf>,
    /// Memory limit, such as 512m
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<i64>,
    /// Memory that the host tries not to reclaim
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_reservation: Option<i64>,
    /// Limit of memory and swap together
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_swap: Option<i64>,
    /// Microseconds of CPU time in each period
    #[arg(long, value_name = "N")]
    cpu_quota: Option<i64>,
    /// Length of a period, in microseconds
    #[arg(long, value_name = "N")]
    cpu_period: Option<u64>,
    /// Microseconds of unused quota that may be saved up
    #[arg(long, value_name = "N")]
    cpu_burst: Option<u64>,
    /// Relative share of CPU time
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// 1 to run only when the host is otherwise idle
    #[arg(long, value_name = "N")]
    cpu_idle: Option<i64>,
    /// Host CPUs to run on
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// Host memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// Most processes and threads
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// Relative share of block I/O
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    id: String,
}

impl Update {
    pub fn run(self, runtime: &Runtime) -> Result<()> {
        let mut container = runtime.open(&self.id)?;
        let resources = match &self.resources {
            Some(path) if path.as_os_str() == "-" => read_resources(std::io::stdin())?,
            Some(path) => read_resources(
                File::open(path).with_context(|| format!("cannot open {}", path.display()))?,
            )?,
            None => self.flags(),
        };
        Ok(container.update(&resources)?)
    }

    fn flags(&self) -> Value {
        json!({
            "memory": {"limit": self.memory, "reservation": self.memory_reservation, "swap": self.memory_swap},
            "cpu": {
                "quota": self.cpu_quota,
                "period": self.cpu_period,
                "burst": self.cpu_burst,
                "shares": self.cpu_share,
                "idle": self.cpu_idle,
                "cpus": self.cpuset_cpus,
                "mems": self.cpuset_mems,
            },
            "pids": {"limit": self.pids_limit.unwrap_or(0)},
            "blockIO": {"weight": self.blkio_weight},
        })
    }
}

/// Bytes, with a binary unit or none. -1 is no limit.
fn size(text: &str) -> Result<i64> {
    if text == "-1" {
        return Ok(-1);
    }
    let bytes = parse_size(text).context("it is not a size such as 512m")?;
    Ok(bytes.try_into().unwrap_or(i64::MAX))
}

#[test]
fn minus_one_is_no_limit() {
    assert_eq!((size("-1").unwrap(), size("2k").unwrap()), (-1, 2048));
    assert!(size("-2").is_err());
}
