//! A place for many cgroups below the caller's own, so that its limits bound them all.
//!
//! On cgroup v2, a cgroup whose children have limits may hold no process itself. So the caller's
//! processes wait in a child for as long as any subtree is there.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Result};
use runxc_spec::Limits;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Cgroup, HostLimits, TOP, UNIFIED, dirs, is_v2, members_of, membership_in, write};

const WAITING_ROOM: &str = "runxc-host";
const CPU_PERIOD: u64 = 100_000;
const PREFIX: &str = "runxc-clones-";
/// A process that forks while it is being moved leaves its child behind.
const ROUNDS: usize = 16;

pub struct Subtree {
    own: Cgroup,
    /// The cgroup between it and the caller's, if it has a budget.
    shared: Option<Cgroup>,
}

/// What the VMs of several templates may use together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Budget {
    /// The process whose templates share it.
    owner: u32,
    /// In bytes.
    memory: u64,
    cpus: Option<u32>,
}

impl Budget {
    /// A process has one at a time.
    pub fn new(memory: u64, cpus: Option<u32>) -> Self {
        let owner = std::process::id();
        Self {
            owner,
            memory,
            cpus,
        }
    }

    /// The bytes that the host could not take back from the VMs.
    pub fn memory_in_use(&self) -> u64 {
        below_caller(self.name().as_ref()).map_or(0, |cgroup| cgroup.anonymous_memory())
    }

    fn name(&self) -> String {
        format!("runxc-budget-{}", self.owner)
    }

    fn impose_on(&self, cgroup: &Cgroup) -> Result<()> {
        let quota = self.cpus.map(|cpus| u64::from(cpus) * CPU_PERIOD);
        let resources = json!({"cpu": {"quota": quota, "period": CPU_PERIOD}});
        let resources = serde_json::from_value(resources).context("cannot encode a budget")?;
        cgroup.update(&HostLimits {
            resources: &resources,
            limits: &Limits::parse(&resources)?,
            memory: Some(self.memory),
        })
    }
}

impl Subtree {
    /// It is named after the calling process.
    pub fn make(budget: Option<&Budget>) -> Result<Self> {
        let above = PathBuf::from(budget.map(Budget::name).unwrap_or_default());
        let name = above.join(format!("{PREFIX}{}", std::process::id()));
        let subtree = Self {
            own: below_caller(&name)?,
            shared: budget.map(|_| below_caller(&above)).transpose()?,
        };
        let home = subtree.home();
        let _turn = home.map(take_turn).transpose()?;
        // The root of all cgroups is exempt, and has no such file.
        if let Some(home) = home.filter(|home| home.join("cgroup.type").exists()) {
            make_directory(&home.join(WAITING_ROOM))?;
            move_all(home, &home.join(WAITING_ROOM))?;
        }
        subtree.own.make_directories()?;
        if let Some((budget, shared)) = budget.zip(subtree.shared.as_ref()) {
            budget.impose_on(shared)?;
        }
        Ok(subtree)
    }

    /// The caller's cgroup, on cgroup v2.
    fn home(&self) -> Option<&Path> {
        let top = self.shared.as_ref().unwrap_or(&self.own);
        top.dirs.get(UNIFIED).filter(|_| is_v2())?.parent()
    }

    /// It has yet to be created.
    pub fn child(&self, name: &str) -> Cgroup {
        let mut child = self.own.clone();
        (child.dirs.values_mut()).for_each(|dir| dir.push(name));
        child
    }

    /// Its children must have gone. The last to go leaves the caller's cgroup as it was found.
    pub fn remove(&self) -> Result<()> {
        let _turn = self.home().map(take_turn).transpose()?;
        self.own.remove()?;
        for dir in self.shared.iter().flat_map(|shared| shared.dirs.values()) {
            // It fails while another subtree is there.
            let _ = fs::remove_dir(dir);
        }
        let Some(home) = self.home() else {
            return Ok(());
        };
        let (room, entries) = (home.join(WAITING_ROOM), fs::read_dir(home));
        let mut names = entries.into_iter().flatten().flatten();
        if !room.exists() || names.any(|e| e.path().is_dir() && e.path() != room) {
            return Ok(());
        }
        let control = home.join("cgroup.subtree_control");
        for name in (fs::read_to_string(&control).unwrap_or_default()).split_whitespace() {
            write(&control, &format!("-{name}"))?;
        }
        move_all(&room, home)?;
        fs::remove_dir(&room).context(format_args!("cannot remove {}", room.display()))
    }
}

fn below_caller(path: &Path) -> Result<Cgroup> {
    let find = || match is_v2() {
        true => Ok([(UNIFIED.into(), home()?.join(path))].into()),
        false => dirs(path),
    };
    let dirs = find().context("cannot find the cgroup hierarchies")?;
    Ok(Cgroup {
        dirs,
        ..Cgroup::default()
    })
}

/// The caller's cgroup, before any subtree moved it.
fn home() -> io::Result<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let own = membership_in(&membership, UNIFIED).ok_or(io::ErrorKind::NotFound)?;
    let mut home = Path::new(TOP).join(own.strip_prefix("/").unwrap_or(own));
    if home.ends_with(WAITING_ROOM) {
        home.pop();
    }
    Ok(home)
}

fn take_turn(home: &Path) -> Result<File> {
    let locked = File::open(home).and_then(|file| file.lock().map(|()| file));
    locked.context(format_args!("cannot lock {}", home.display()))
}

fn make_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("cannot make {}", path.display()))
}

fn move_all(from: &Path, to: &Path) -> Result<()> {
    for _ in 0..ROUNDS {
        let members = members_of(from);
        if members.is_empty() {
            break;
        }
        for pid in members {
            match write(&to.join("cgroup.procs"), &pid.to_string()) {
                Err(error) if error.os_code() == Some(libc::ESRCH) => {}
                moved => moved?,
            }
        }
    }
    Ok(())
}
