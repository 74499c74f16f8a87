//! The `process` object. oci-spec's own type would reject bytes that are not UTF-8, capabilities
//! that it does not know, and the specification's names for scheduler flags.

use std::path::Path;

use oci_spec::runtime::{Box as ConsoleSize, PosixRlimit};
use runxc_error::{Error, Result};
use runxc_protocol::{self as protocol, Bytes, Stdio, WindowSize};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{capabilities, items, json};

/// A process to run in a container.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProcessSpec {
    pub terminal: bool,
    pub user: User,
    pub args: Option<Vec<Bytes>>,
    pub env: Option<Vec<Bytes>>,
    pub cwd: Bytes,
    pub no_new_privileges: bool,
    oom_score_adj: Option<i32>,
    console_size: Option<ConsoleSize>,
    capabilities: Option<Capabilities>,
    rlimits: Option<Vec<PosixRlimit>>,
    scheduler: Option<Scheduler>,
    io_priority: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub additional_gids: Option<Vec<u32>>,
    umask: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    bounding: Option<Vec<String>>,
    effective: Option<Vec<String>>,
    permitted: Option<Vec<String>>,
    inheritable: Option<Vec<String>>,
    ambient: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Scheduler {
    policy: String,
    flags: Option<Vec<String>>,
    nice: i32,
    priority: u32,
    runtime: u64,
    deadline: u64,
    period: u64,
}

impl ProcessSpec {
    /// Reads the file that `exec --process` names.
    pub fn load(path: &Path) -> Result<Self> {
        json::parse(&json::read(path)?, "the process file")
    }

    /// Adds a capability, named as in `CAP_NET_RAW`, to the sets that `exec --cap` changes.
    pub fn add_capability(&mut self, name: &str) {
        let sets = self.capabilities.get_or_insert_default();
        for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted] {
            set.get_or_insert_default().push(name.to_owned());
        }
        if items(&sets.inheritable).iter().any(|known| known == name) {
            sets.ambient.get_or_insert_default().push(name.to_owned());
        }
    }

    /// A process file that has no capabilities gets the container's.
    pub fn inherit_from(&mut self, first: &Self) {
        self.capabilities = self.capabilities.take().or(first.capabilities.clone());
        self.rlimits = self.rlimits.take().or(first.rlimits.clone());
        self.oom_score_adj = self.oom_score_adj.or(first.oom_score_adj);
    }

    pub fn console_size(&self) -> Option<WindowSize> {
        let clamp = |cells: u64| cells.try_into().unwrap_or(u16::MAX);
        self.console_size.map(|size| WindowSize {
            rows: clamp(size.height()),
            columns: clamp(size.width()),
        })
    }

    /// Checks the fields. The caller fills in `stdio`.
    pub fn for_guest(&self) -> Result<protocol::Process> {
        let (args, env) = (items(&self.args), items(&self.env));
        if args.is_empty() {
            return Err(Error::invalid("process.args", "it must not be empty"));
        }
        if !self.cwd.starts_with(b"/") {
            return Err(Error::invalid("process.cwd", "it must be an absolute path"));
        }
        let cwd = std::slice::from_ref(&self.cwd);
        for (field, strings) in [("args", args), ("env", env), ("cwd", cwd)] {
            if strings.iter().any(|string| string.contains(&0)) {
                return Err(Error::invalid(
                    format!("process.{field}"),
                    "it holds a NUL byte",
                ));
            }
        }
        let unnamed = |entry: &Bytes| !entry.contains(&b'=') || entry.starts_with(b"=");
        if let Some(index) = env.iter().position(unnamed) {
            let field = format!("process.env[{index}]");
            return Err(Error::invalid(field, "it is not NAME=VALUE"));
        }
        if self.io_priority.is_some() {
            log::warn!("process.ioPriority has no effect: the guest has no block device");
        }
        let sets = self.capabilities.clone().unwrap_or_default();
        let mask = |set| capabilities::mask(items(set));
        Ok(protocol::Process {
            args: args.to_vec(),
            env: env.to_vec(),
            cwd: self.cwd.clone(),
            uid: self.user.uid,
            gid: self.user.gid,
            additional_gids: items(&self.user.additional_gids).to_vec(),
            umask: self.user.umask,
            capabilities: protocol::Capabilities {
                bounding: mask(&sets.bounding),
                effective: mask(&sets.effective),
                permitted: mask(&sets.permitted),
                inheritable: mask(&sets.inheritable),
                ambient: mask(&sets.ambient),
            },
            rlimits: items(&self.rlimits).iter().map(rlimit).collect(),
            no_new_privileges: self.no_new_privileges,
            oom_score_adj: self.oom_score_adj,
            scheduler: self.scheduler.as_ref().map(scheduler).transpose()?,
            stdio: Stdio::default(),
        })
    }
}

fn rlimit(limit: &PosixRlimit) -> protocol::Rlimit {
    protocol::Rlimit {
        // The variants are declared in the order of Linux's numbers.
        resource: limit.typ() as u32,
        soft: limit.soft(),
        hard: limit.hard(),
    }
}

fn scheduler(spec: &Scheduler) -> Result<protocol::Scheduler> {
    const POLICIES: [&str; 7] = ["OTHER", "FIFO", "RR", "BATCH", "ISO", "IDLE", "DEADLINE"];
    const FLAGS: [&str; 7] = [
        "FLAG_RESET_ON_FORK",
        "FLAG_RECLAIM",
        "FLAG_DL_OVERRUN",
        "FLAG_KEEP_POLICY",
        "FLAG_KEEP_PARAMS",
        "FLAG_UTIL_CLAMP_MIN",
        "FLAG_UTIL_CLAMP_MAX",
    ];
    let number = |known: [&str; 7], name: &str| {
        let found = known
            .iter()
            .position(|known| name.strip_prefix("SCHED_") == Some(known));
        found.ok_or_else(|| Error::invalid("process.scheduler", format!("{name:?} is unknown")))
    };
    let mut flags = 0;
    for name in items(&spec.flags) {
        flags |= 1 << number(FLAGS, name)?;
    }
    Ok(protocol::Scheduler {
        policy: number(POLICIES, &spec.policy)? as u32,
        flags,
        nice: spec.nice,
        priority: spec.priority,
        runtime: spec.runtime,
        deadline: spec.deadline,
        period: spec.period,
    })
}
