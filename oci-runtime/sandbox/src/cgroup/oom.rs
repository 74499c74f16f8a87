//! Tells whether the host's OOM killer has struck in a cgroup.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use super::{Cgroup, is_v2};

/// Counts from when it was made.
pub struct OomKills {
    counters: File,
    before: u64,
}

impl OomKills {
    /// `counters` is from [`Cgroup::oom_counters`].
    pub fn new(counters: OwnedFd) -> Self {
        let counters = File::from(counters);
        let before = count(&counters);
        Self { counters, before }
    }

    pub fn any(&self) -> bool {
        count(&self.counters) > self.before
    }
}

impl Cgroup {
    pub fn oom_counters(&self) -> Option<File> {
        let name = match is_v2() {
            true => "memory.events",
            false => "memory.oom_control",
        };
        File::open(self.dir("memory")?.join(name)).ok()
    }

    /// Apart from when a proxy took the limit to 0, to tell the engine of an OOM kill in the guest.
    pub fn has_met_oom_killer(&self) -> bool {
        let limit = self.dir("memory").map(|f| fs::read(f.join("memory.max")));
        let is_staged = matches!(limit, Some(Ok(limit)) if limit == b"0\n");
        !is_staged && self.oom_counters().is_some_and(|file| count(&file) > 0)
    }
}

fn count(counters: &File) -> u64 {
    let mut bytes = [0; 512];
    let len = counters.read_at(&mut bytes, 0).unwrap_or(0);
    let text = String::from_utf8_lossy(&bytes[..len]);
    let value = |line: &str| line.strip_prefix("oom_kill ")?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}
