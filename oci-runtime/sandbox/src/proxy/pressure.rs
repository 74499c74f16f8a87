//! Asks the guest for the memory that it can spare, when the host is short of it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use runxc_monitor::{Client, Patience};
use runxc_protocol::Task;
use rustix::event::{PollFd, PollFlags, poll};

/// Tasks have waited for memory for 20 ms in 2 s. A user may ask for no shorter period.
const TRIGGER: &[u8] = b"some 20000 2000000\0";
/// A guest that loses its caches all the time would only add to the pressure.
const REST: Duration = Duration::from_secs(30);

/// It holds all that it reads, because the proxy leaves the host's files behind.
pub struct Pressure {
    stalls: File,
    host: File,
    /// `memory.current`, `memory.high` and `memory.max` of each cgroup above the container's.
    above: Vec<[File; 3]>,
}

impl Pressure {
    /// It fails on a host without PSI.
    pub fn open(cgroup: &Path) -> io::Result<Self> {
        let mut stalls = File::options()
            .read(true)
            .write(true)
            .open("/proc/pressure/memory")?;
        stalls.write_all(TRIGGER)?;
        let counters = |dir: &Path| {
            let [current, high, max] = ["current", "high", "max"]
                .map(|name| File::open(dir.join(format!("memory.{name}"))).ok());
            Some([current?, high?, max?])
        };
        let above = cgroup.ancestors().skip(1).map_while(counters).collect();
        Ok(Self {
            stalls,
            host: File::open("/proc/meminfo")?,
            above,
        })
    }

    pub fn follow(self, monitor: Arc<Client>) -> io::Result<()> {
        let follow = move || {
            let mut stalls = [PollFd::new(&self.stalls, PollFlags::PRI)];
            while poll(&mut stalls, None).is_ok() && !stalls[0].revents().contains(PollFlags::ERR) {
                if self.is_short() {
                    // A guest need not agree. Its limit still holds.
                    let _ = monitor.perform(&Task::Reclaim {}, Patience::AMPLE);
                    thread::sleep(REST);
                }
            }
        };
        thread::Builder::new()
            .name("pressure".into())
            .spawn(follow)
            .map(drop)
    }

    /// Stalls alone may be those of a neighbour at its own limit.
    fn is_short(&self) -> bool {
        let number = |file: &File, label: &str| {
            let mut text = [0; 256];
            let len = file.read_at(&mut text, 0).ok()?;
            let (_, rest) = str::from_utf8(&text[..len]).ok()?.split_once(label)?;
            rest.split_whitespace().next()?.parse::<u64>().ok()
        };
        let host = number(&self.host, "MemTotal:").zip(number(&self.host, "MemAvailable:"));
        let cgroups = self.above.iter().filter_map(|[current, limits @ ..]| {
            let limit = limits.iter().filter_map(|file| number(file, "")).min()?;
            Some((limit, limit.saturating_sub(number(current, "")?)))
        });
        host.into_iter()
            .chain(cgroups)
            .any(|(all, left)| left < all / 10)
    }
}
