//! The counters of /proc/xlibos/stats.

use std::ops::Sub;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    pub calls_trapped: u64,
    pub calls_direct: u64,
    pub sites_patched: u64,
}

impl Stats {
    /// Reads the last value of each counter from text that may hold other lines too.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let counter = |name: &str| {
            text.lines()
                .rev()
                .find_map(|line| line.trim_start().strip_prefix(name)?.trim().parse().ok())
                .unwrap_or_else(|| panic!("no {name} in:\n{text}"))
        };
        Self {
            calls_trapped: counter("calls_trapped "),
            calls_direct: counter("calls_direct "),
            sites_patched: counter("sites_patched "),
        }
    }

    pub fn calls(&self) -> u64 {
        self.calls_trapped + self.calls_direct
    }

    /// The share of direct calls, from 0 to 100.
    pub fn percent_direct(&self) -> f64 {
        100.0 * self.calls_direct as f64 / self.calls().max(1) as f64
    }
}

impl Sub for Stats {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            calls_trapped: self.calls_trapped - earlier.calls_trapped,
            calls_direct: self.calls_direct - earlier.calls_direct,
            sites_patched: self.sites_patched - earlier.sites_patched,
        }
    }
}
