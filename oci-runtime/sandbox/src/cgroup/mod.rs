//! The container's cgroup on the host, which holds its proxies and the monitor that it started.

mod dbus;
mod oom;
mod pod;
mod settings;
mod subtree;
mod systemd;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

pub use oom::OomKills;
pub use pod::pod_limits;
use runxc_error::{Context, Error, Result};
use runxc_spec::VmResources;
use runxc_sys::{mount, privileges};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
pub use settings::HostLimits;
pub use subtree::{Budget, Subtree};

const TOP: &str = "/sys/fs/cgroup";
/// The key of cgroup v2's one hierarchy.
const UNIFIED: &str = "";
const V1_CONTROLLERS: [&str; 9] = [
    "blkio",
    "cpu",
    "cpuacct",
    "cpuset",
    "freezer",
    "hugetlb",
    "memory",
    "pids",
    "name=systemd",
];
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a freeze waits for the system calls that are under way.
const FREEZE_PATIENCE: Duration = Duration::from_secs(3);

/// Who makes a container's cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CgroupManager {
    #[default]
    Cgroupfs,
    Systemd,
    /// The container stays in its caller's cgroup.
    Disabled,
}

/// It has no directory where the container has no cgroup of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cgroup {
    /// By v1 controller, or [`UNIFIED`].
    #[serde(rename = "folders")]
    dirs: BTreeMap<String, PathBuf>,
    scope: Option<systemd::Scope>,
    /// The container writes to a tmpfs, whose pages are charged here and cannot be reclaimed.
    #[serde(default)]
    holds_files: bool,
}

impl Cgroup {
    /// Decides where the cgroup goes. Nothing is made, so that it can be recorded first.
    pub fn locate(manager: CgroupManager, path: Option<&Path>, id: &str) -> Result<Self> {
        let mut cgroup = Self::default();
        match manager {
            CgroupManager::Disabled => {}
            CgroupManager::Systemd => cgroup.scope = Some(systemd::Scope::parse(path, id)?),
            CgroupManager::Cgroupfs => {
                let path = path.unwrap_or(Path::new(id));
                let climbs = path.components().any(|part| part == Component::ParentDir);
                if climbs || path.file_name().is_none() {
                    let problem = "it must name a cgroup below the root, without `..`";
                    return Err(Error::invalid("linux.cgroupsPath", problem));
                }
                cgroup.dirs = dirs(path).context("cannot find the cgroup hierarchies")?;
            }
        }
        if !cgroup.members().is_empty() {
            return Err(Error::invalid("linux.cgroupsPath", "that cgroup is in use"));
        }
        Ok(cgroup)
    }

    pub fn allow_for_files(&mut self) {
        self.holds_files = true;
    }

    /// Under runc, files on a tmpfs may take all of a container's memory. The guest's cache can
    /// fill its RAM all the same, so they need that room beside it.
    pub fn memory_limit(&self, vm: &VmResources) -> u64 {
        vm.host_memory() + u64::from(self.holds_files) * vm.size.capacity
    }

    /// Makes the cgroup, with `pid` in it, or for 0 the calling process.
    pub fn create(&mut self, pid: i32, limits: &HostLimits) -> Result<()> {
        if let Some(scope) = &self.scope {
            let path = scope.start(pid, &limits.unit_properties(is_v2()))?;
            self.dirs = dirs(&path).context("cannot find the cgroup hierarchies")?;
        }
        match self.make_directories().and_then(|()| self.add(pid)) {
            Err(error) if is_denied(&error) && !privileges::is_host_root() => {
                log::debug!("running without a cgroup: {error}");
                for dir in std::mem::take(&mut self.dirs).values() {
                    // Most were never made.
                    let _ = fs::remove_dir(dir);
                }
                Ok(())
            }
            made => made.and_then(|()| self.write_limits(limits)),
        }
    }

    /// Makes the cgroup without a process. On v2 it returns the directory, to fork one into.
    pub(crate) fn create_empty(&self, limits: &HostLimits) -> Result<Option<File>> {
        self.make_directories()?;
        self.write_limits(limits)?;
        let dir = self.dirs.get(UNIFIED).filter(|_| is_v2());
        let opened = dir.map(File::open).transpose();
        opened.context("cannot open a cgroup")
    }

    fn make_directories(&self) -> Result<()> {
        self.dirs.iter().try_for_each(|(controller, dir)| {
            make(controller, dir).context(format_args!("cannot make {}", dir.display()))
        })
    }

    pub fn add(&self, pid: i32) -> Result<()> {
        let add = |dir: &PathBuf| write(&dir.join("cgroup.procs"), &pid.to_string());
        self.dirs.values().try_for_each(add)
    }

    pub fn update(&self, limits: &HostLimits) -> Result<()> {
        self.write_limits(limits)?;
        match &self.scope {
            // Otherwise systemd would put the old values back at its next reload.
            Some(scope) => scope.set(&limits.unit_properties(is_v2())),
            None => Ok(()),
        }
    }

    fn write_limits(&self, limits: &HostLimits) -> Result<()> {
        if self.dirs.is_empty() {
            return Ok(());
        }
        let mut refused = Vec::new();
        for setting in limits.settings(is_v2())? {
            let controller = setting.file.split('.').next().unwrap_or_default();
            let dir = self.dirs.get(if is_v2() { UNIFIED } else { controller });
            match dir
                .map(|dir| dir.join(&setting.file))
                .filter(|file| file.exists())
            {
                Some(file) if write(&file, &setting.value).is_ok() => {}
                Some(file) => refused.push((file, setting.value)),
                None if setting.optional => {}
                None => {
                    let reason = "the container's cgroup on this host has no such control";
                    return Err(Error::refused(
                        format!("the limit {}", setting.file),
                        reason,
                    ));
                }
            }
        }
        // Some limits must follow another when they rise, and precede it when they fall.
        refused
            .iter()
            .try_for_each(|(file, value)| write(file, value))
    }

    /// In bytes; 0 where there is no cgroup.
    pub fn anonymous_memory(&self) -> u64 {
        let dir = self.dir("memory");
        let counters = dir.and_then(|dir| fs::read_to_string(dir.join("memory.stat")).ok());
        let key = if is_v2() { "anon " } else { "rss " };
        let value = |text: String| {
            text.lines()
                .find_map(|line| line.strip_prefix(key)?.parse().ok())
        };
        counters.and_then(value).unwrap_or(0)
    }

    /// Does nothing where there is no freezer.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        let (request, value, report, done) =
            match (self.dirs.get("freezer"), self.dirs.get(UNIFIED)) {
                (Some(dir), _) => {
                    let (file, word) = (
                        dir.join("freezer.state"),
                        if frozen { "FROZEN" } else { "THAWED" },
                    );
                    (file.clone(), word, file, word)
                }
                (None, Some(dir)) => {
                    let (value, done) = if frozen {
                        ("1", "frozen 1")
                    } else {
                        ("0", "frozen 0")
                    };
                    (
                        dir.join("cgroup.freeze"),
                        value,
                        dir.join("cgroup.events"),
                        done,
                    )
                }
                (None, None) => return Ok(()),
            };
        write(&request, value)?;
        let reached = || fs::read_to_string(&report).is_ok_and(|text| text.contains(done));
        // A thread that waits for a volume runs none of its own code again: it freezes on its way out.
        if frozen && !within(FREEZE_PATIENCE, reached) {
            log::debug!("a thread of the monitor is still in a system call");
        }
        Ok(())
    }

    /// The directory that has a controller's files.
    pub fn dir(&self, controller: &str) -> Option<&Path> {
        let key = if is_v2() { UNIFIED } else { controller };
        self.dirs.get(key).map(PathBuf::as_path)
    }

    pub fn members(&self) -> Vec<i32> {
        let mut pids: Vec<_> = self.dirs.values().flat_map(|f| members_of(f)).collect();
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    /// Kills what is left in the cgroup, and removes it. Repeatable.
    pub fn remove(&self) -> Result<()> {
        for dir in self.dirs.values() {
            let mut result = Ok(());
            within(PATIENCE, || {
                result = fs::remove_dir(dir);
                let busy = matches!(&result, Err(e) if e.kind() == io::ErrorKind::ResourceBusy);
                if busy {
                    for pid in self.members().into_iter().filter_map(Pid::from_raw) {
                        // One that outlives this keeps the cgroup, which is reported.
                        let _ = kill_process(pid, Signal::KILL);
                    }
                }
                !busy
            });
            // systemd removes an empty scope, and does not let a user do it.
            if result.is_err() && dir.exists() && self.scope.is_none() {
                return result.context(format_args!("cannot remove {}", dir.display()));
            }
        }
        // Without directories the scope never started, and its name may be another container's.
        if let Some(scope) = self.scope.as_ref().filter(|_| !self.dirs.is_empty()) {
            scope.stop();
        }
        Ok(())
    }
}

fn members_of(dir: &Path) -> Vec<i32> {
    let list = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|line| line.parse().ok()).collect()
}

pub fn is_v2() -> bool {
    rustix::fs::statfs(TOP).is_ok_and(|info| info.f_type == libc::CGROUP2_SUPER_MAGIC)
}

/// Finds a cgroup in each hierarchy. As in runc, a relative path starts from the caller's cgroup
/// on v1, and from its parent on v2.
fn dirs(path: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let own = |controller| membership_in(&membership, controller).unwrap_or(Path::new("/"));
    let below = |top: &Path, path: PathBuf| top.join(path.strip_prefix("/").unwrap_or(&path));
    if is_v2() {
        let base = own(UNIFIED).parent().unwrap_or(Path::new("/"));
        return Ok([(UNIFIED.to_owned(), below(Path::new(TOP), base.join(path)))].into());
    }
    let mut dirs = BTreeMap::new();
    for entry in mount::table()?
        .iter()
        .filter(|entry| entry.point.starts_with(TOP) && entry.is_visible())
    {
        let controllers = V1_CONTROLLERS.into_iter().filter(|controller| {
            entry.fs_type == "cgroup" && entry.fs_options.split(',').any(|name| name == *controller)
        });
        for controller in controllers.chain((entry.fs_type == "cgroup2").then_some(UNIFIED)) {
            let full = own(controller).join(path);
            let visible = full.strip_prefix(&entry.root).unwrap_or(&full).to_owned();
            dirs.insert(controller.to_owned(), below(&entry.point, visible));
        }
    }
    Ok(dirs)
}

/// Looks a controller up in the text of /proc/PID/cgroup.
fn membership_in<'a>(text: &'a str, controller: &str) -> Option<&'a Path> {
    text.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let listed = controllers.split(',').any(|name| name == controller);
        listed.then_some(Path::new(path))
    })
}

/// Makes a directory and those above it, each ready to hold processes under every controller.
fn make(controller: &str, dir: &Path) -> io::Result<()> {
    let Some(parent) = dir.parent().filter(|parent| parent.starts_with(TOP)) else {
        return Ok(());
    };
    make(controller, parent)?;
    if controller == UNIFIED {
        let read = |name| fs::read_to_string(parent.join(name)).unwrap_or_default();
        let (available, enabled) = (read("cgroup.controllers"), read("cgroup.subtree_control"));
        let missing = |name: &&str| !enabled.split_whitespace().any(|on| on == *name);
        for name in available.split_whitespace().filter(missing) {
            // A limit that needs a controller which we may not enable is reported later.
            let _ = write(&parent.join("cgroup.subtree_control"), &format!("+{name}"));
        }
    }
    if let Err(error) = fs::create_dir(dir)
        && !dir.is_dir()
    {
        return Err(error);
    }
    if controller == "cpuset" {
        for name in ["cpuset.cpus", "cpuset.mems"] {
            if fs::read(dir.join(name)).is_ok_and(|list| list.trim_ascii().is_empty()) {
                fs::write(dir.join(name), fs::read(parent.join(name))?)?;
            }
        }
    }
    Ok(())
}

fn write(file: &Path, value: &str) -> Result<()> {
    let opened = File::options().write(true).open(file);
    let written = opened.and_then(|mut file| file.write_all(value.as_bytes()));
    written.context(format_args!("cannot write {value:?} to {}", file.display()))
}

fn is_denied(error: &Error) -> bool {
    matches!(
        error.os_code(),
        Some(libc::EACCES | libc::EPERM | libc::EROFS)
    )
}

/// Polls until `done`, and says whether that came in time.
fn within(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 4);
    }
    true
}
