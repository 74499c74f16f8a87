//! A container's cgroup in the guest.

use std::fs::{self, File};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use runxc_protocol::{Limit, Resources, Stats};
use rustix::event::PollFlags;

use crate::sys;

pub const ROOT: &str = "/sys/fs/cgroup";

/// For the first container.
static UNUSED: Mutex<Option<Cgroup>> = Mutex::new(None);

/// Turns on every controller that the kernel has.
pub fn enable_controllers() -> Result<()> {
    let root = Path::new(ROOT);
    let known = fs::read_to_string(root.join("cgroup.controllers"))?;
    let changes: Vec<_> = known.split_whitespace().map(|c| format!("+{c}")).collect();
    sys::set(root.join("cgroup.subtree_control"), changes.join(" "))
}

/// Does before a template is saved what each of its clones would do.
pub fn prepare() -> Result<()> {
    // The kernel patches its code when a controller gets its first cgroup, and again for the first
    // quota. That would split the huge pages of a clone's code, so this one keeps it all switched on.
    let empty = ManuallyDrop::new(Cgroup::create()?);
    // A kernel without the CPU controller has nothing to switch on.
    let _ = empty.set("cpu.max", "100000");
    let first = Cgroup::create()?;
    *sys::lock(&UNUSED) = Some(first);
    Ok(())
}

/// What the whole VM has used.
pub fn cpu_time_of_all() -> io::Result<Duration> {
    let counters = fs::read_to_string(Path::new(ROOT).join("cpu.stat"))?;
    Ok(Duration::from_micros(counter(&counters, "usage_usec")))
}

/// Removed when dropped.
pub struct Cgroup(PathBuf);

pub struct Freezer(File);

impl Freezer {
    pub fn thaw(&self) -> io::Result<()> {
        self.0.write_all_at(b"0", 0)
    }
}

impl Cgroup {
    /// It is not named after the container, whose ID could be that of a control file.
    pub fn create() -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if let Some(unused) = sys::lock(&UNUSED).take() {
            return Ok(unused);
        }
        let name = format!("container-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let path = Path::new(ROOT).join(name);
        fs::create_dir(&path).context("create the container's cgroup")?;
        Ok(Self(path))
    }

    fn set(&self, file: &str, value: impl std::fmt::Display) -> Result<()> {
        sys::set(self.0.join(file), value)
    }

    fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.0.join(file)).with_context(|| format!("read {file}"))
    }

    /// Moves the calling process in.
    pub fn enter(&self) -> Result<()> {
        self.set("cgroup.procs", 0)
    }

    /// The same for a later process. A container that manages cgroups itself, as systemd does, may
    /// have closed the top one to processes; then the caller goes where `first_pid` is. That ID is
    /// one of guest-init's /proc, so the caller must still have that mounted.
    pub fn enter_beside(&self, first_pid: i32) -> Result<()> {
        self.enter().or_else(|error| {
            let membership = fs::read_to_string(format!("/proc/{first_pid}/cgroup"))?;
            let path = membership.trim_end().strip_prefix("0::/").ok_or(error)?;
            sys::set(Path::new(ROOT).join(path).join("cgroup.procs"), 0)
        })
    }

    pub fn limit(&self, resources: &Resources) -> Result<()> {
        if let Some(limit) = resources.memory {
            self.set("memory.max", spell(limit))?;
        }
        if let Some(whole) = resources.oom_group {
            self.set("memory.oom.group", u8::from(whole))?;
        }
        if let Some(limit) = resources.pids {
            self.set("pids.max", spell(limit))?;
        }
        if resources.cpu_quota.is_some() || resources.cpu_period.is_some() {
            let now = self.read("cpu.max")?;
            let (quota, period) = now.trim().split_once(' ').context("malformed cpu.max")?;
            let quota = resources.cpu_quota.map_or(quota.into(), spell);
            let period = resources
                .cpu_period
                .map_or(period.into(), |p| p.to_string());
            self.set("cpu.max", format!("{quota} {period}"))?;
        }
        if let Some(weight) = resources.cpu_weight {
            self.set("cpu.weight", weight)?;
        }
        if let Some(cpus) = &resources.cpus {
            self.set("cpuset.cpus", format!("{cpus}\n"))?;
        }
        Ok(())
    }

    /// From now on no process runs its own code. Says whether, within `limit`, all have also come
    /// out of the kernel, where one may be waiting for a volume.
    pub fn freeze(&self, limit: Duration) -> Result<bool> {
        self.set("cgroup.freeze", 1)?;
        self.wait_until(Some(limit), |events| {
            counter(events, "frozen") == 1 || counter(events, "populated") == 0
        })
    }

    pub fn thaw(&self) -> Result<()> {
        self.set("cgroup.freeze", 0)
    }

    /// For a snapshot's clones, which can then thaw it without opening or closing a file.
    pub fn freezer(&self) -> io::Result<Freezer> {
        let path = self.0.join("cgroup.freeze");
        File::options().write(true).open(path).map(Freezer)
    }

    /// Kills every process, and waits until all have gone.
    pub fn kill(&self) -> Result<()> {
        self.set("cgroup.kill", 1)?;
        let is_empty = |events: &str| counter(events, "populated") == 0;
        self.wait_until(None, is_empty).map(drop)
    }

    fn wait_until(&self, limit: Option<Duration>, done: impl Fn(&str) -> bool) -> Result<bool> {
        let (events, start) = (Events::open(&self.0.join("cgroup.events"))?, Instant::now());
        while !done(&events.read()?) {
            let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
            if !sys::wait_for(events.as_fd(), PollFlags::PRI, left)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The processes here and below, by their IDs outside the container.
    pub fn pids(&self) -> Result<Vec<i32>> {
        anyhow::ensure!(self.0.exists(), "container not running");
        Ok(subtree(&self.0).iter().flat_map(|d| members(d)).collect())
    }

    pub fn memory_events(&self) -> io::Result<Events> {
        Events::open(&self.0.join("memory.events"))
    }

    pub fn stats(&self) -> Result<Stats> {
        let number = |file| Ok::<_, anyhow::Error>(self.read(file)?.trim().parse::<u64>().ok());
        let cpu = self.read("cpu.stat")?;
        let memory = self.read("memory.stat")?;
        let time = |key| Duration::from_micros(counter(&cpu, key));
        Ok(Stats {
            cpu_user: time("user_usec"),
            cpu_system: time("system_usec"),
            cpu_periods: counter(&cpu, "nr_periods"),
            cpu_throttled_periods: counter(&cpu, "nr_throttled"),
            cpu_throttled: time("throttled_usec"),
            memory_current: number("memory.current")?.unwrap_or(0),
            memory_peak: number("memory.peak")?.unwrap_or(0),
            memory_cache: counter(&memory, "file"),
            memory_anonymous: counter(&memory, "anon"),
            memory_inactive_cache: counter(&memory, "inactive_file"),
            page_faults: counter(&memory, "pgfault"),
            major_page_faults: counter(&memory, "pgmajfault"),
            memory_limit: number("memory.max")?,
            oom_kills: counter(&self.read("memory.events")?, "oom_kill"),
            pids_current: number("pids.current")?.unwrap_or(0),
            pids_limit: number("pids.max")?,
        })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for dir in subtree(&self.0).iter().rev() {
            sys::log_failure("remove a cgroup", fs::remove_dir(dir));
        }
    }
}

/// A file of counters that raises `POLLPRI` when they have changed since it was read.
pub struct Events(File);

impl Events {
    fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn read(&self) -> io::Result<String> {
        let mut buffer = [0; 256];
        let len = self.0.read_at(&mut buffer, 0)?;
        Ok(String::from_utf8_lossy(&buffer[..len]).into_owned())
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The value on the line `KEY VALUE`, or 0.
pub fn counter(text: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

fn spell(limit: Limit) -> String {
    match limit {
        Limit::Unlimited => "max".into(),
        Limit::At(value) => value.to_string(),
    }
}

/// A cgroup and all below it, parents first.
fn subtree(top: &Path) -> Vec<PathBuf> {
    let mut found = vec![top.to_owned()];
    let mut next = 0;
    while let Some(dir) = found.get(next) {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        found.extend(children.map(|entry| entry.path()));
        next += 1;
    }
    found
}

fn members(dir: &Path) -> Vec<i32> {
    let text = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|pid| pid.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_is_found_by_its_whole_name() {
        let text = "oom_kill 2\noom 5\n";
        assert_eq!(counter(text, "oom"), 5);
        assert_eq!(counter(text, "oom_kill"), 2);
        assert_eq!(counter(text, "max"), 0);
    }
}
