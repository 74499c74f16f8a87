//! The containers of this VM.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runxc_protocol::{self as protocol, Namespace, Process, Seccomp};
use rustix::system::{setdomainname, sethostname};
use rustix::thread::{ThreadNameSpaceType as Kind, UnshareFlags, move_into_thread_name_spaces};

use crate::cgroup::Cgroup;
use crate::disks::Disks;
use crate::files::{self, MappedFiles};
use crate::process::{self, Child, Gate, Launch, Streams};
use crate::rootfs::{self, SharedTmpfs};
use crate::session::requests::Messenger;
use crate::{host_sockets, log, sys};

static CONTAINERS: Mutex<BTreeMap<String, Arc<Container>>> = Mutex::new(BTreeMap::new());

pub struct Container {
    id: String,
    cgroup: Cgroup,
    /// The first process.
    pid: i32,
    pidfd: OwnedFd,
    process: Process,
    /// Holds the command back until `Start`.
    gate: Mutex<Option<Gate>>,
    pub session: Messenger,
    /// As of the last checkpoint.
    pub mapped_files: Mutex<MappedFiles>,
    seccomp: Option<Seccomp>,
    personality: Option<u32>,
    _shared: SharedTmpfs,
    disks: Mutex<Disks>,
}

pub fn find(id: &str) -> Result<Arc<Container>> {
    let found = sys::lock(&CONTAINERS).get(id).cloned();
    found.with_context(|| format!("container not running: {id}"))
}

pub fn is_any_left() -> bool {
    !sys::lock(&CONTAINERS).is_empty()
}

pub fn id_of_process(pid: i32) -> Option<String> {
    let all: Vec<_> = sys::lock(&CONTAINERS).values().cloned().collect();
    let has_it = |it: &&Arc<Container>| it.cgroup.pids().is_ok_and(|pids| pids.contains(&pid));
    all.iter()
        .find(has_it)
        .map(|container| container.id.clone())
}

impl Container {
    /// The calling thread is left with the container's PID namespace for its children.
    pub fn create(
        mut spec: protocol::Container,
        session: Messenger,
    ) -> Result<(Arc<Self>, Child, Streams)> {
        static CREATING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = sys::lock(&CREATING);
        ensure!(find(&spec.id).is_err(), "container {} exists", spec.id);

        let listeners = host_sockets::take_inherited(&spec.id);
        let disks = Disks::attach(&mut spec.devices)?;
        let cgroup = Cgroup::create()?;
        cgroup.limit(&spec.resources)?;
        let shared = SharedTmpfs::for_mounts(&spec.mounts)?;
        rootfs::attach_common_volumes(&spec)?;
        // A child cannot take the lock that finding a container needs.
        let ipc = owner(&spec.ipc_namespace)?;
        let uts = owner(&spec.uts_namespace)?;
        enter(Kind::PROCESS_ID, owner(&spec.pid_namespace)?.as_deref())?;
        let launch = Launch {
            process: &spec.process,
            seccomp: spec.seccomp.as_ref(),
            personality: spec.personality,
            listeners: &listeners,
        };
        let (child, streams, gate) = process::spawn(&launch, |open_terminal| {
            cgroup.enter()?;
            enter(Kind::MOUNT | Kind::CONTROL_GROUP, None)?;
            enter(Kind::INTER_PROCESS_COMMUNICATION, ipc.as_deref())?;
            enter(Kind::HOST_NAME_AND_NIS_DOMAIN_NAME, uts.as_deref())?;
            configure_kernel(&spec)?;
            rootfs::enter(&spec, &shared, open_terminal)
        })?;
        let container = Arc::new(Self {
            id: spec.id,
            cgroup,
            pid: child.pid(),
            pidfd: child.as_fd().try_clone_to_owned()?,
            process: spec.process,
            gate: Mutex::new(Some(gate)),
            session,
            mapped_files: Mutex::default(),
            seccomp: spec.seccomp,
            personality: spec.personality,
            _shared: shared,
            disks: disks.into(),
        });
        sys::lock(&CONTAINERS).insert(container.id.clone(), container.clone());
        Ok((container, child, streams))
    }

    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub fn first_process(&self) -> &Process {
        &self.process
    }

    pub fn root(&self) -> Result<OwnedFd> {
        let root = std::fs::File::open(format!("/proc/{}/root", self.pid));
        Ok(root.context("container not running")?.into())
    }

    /// The calling thread is left in the container's mount namespace.
    pub fn enter_files(&self) -> Result<()> {
        // SAFETY: the descriptor table stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        enter(Kind::MOUNT, Some(self))
    }

    pub fn start(&self) -> Result<()> {
        let gate = sys::lock(&self.gate).take();
        gate.context("cannot start an already running container")?
            .open()
    }

    /// The calling thread is left with the container's PID namespace for its children.
    pub fn exec(&self, process: &Process) -> Result<(Child, Streams)> {
        let launch = Launch {
            process,
            seccomp: self.seccomp.as_ref(),
            personality: self.personality,
            listeners: &[],
        };
        enter(Kind::PROCESS_ID, Some(self))?;
        let (child, streams, gate) = process::spawn(&launch, |open_terminal| {
            self.cgroup.enter_beside(self.pid)?;
            let kinds = Kind::MOUNT
                | Kind::CONTROL_GROUP
                | Kind::INTER_PROCESS_COMMUNICATION
                | Kind::HOST_NAME_AND_NIS_DOMAIN_NAME
                | Kind::NETWORK;
            enter(kinds, Some(self))?;
            open_terminal().map(drop)
        })?;
        gate.open()?;
        Ok((child, streams))
    }

    pub fn signal(&self, signal: i32, all: bool) -> Result<()> {
        if !all {
            return process::signal(self.pidfd.as_fd(), signal).context("signal the container");
        }
        for pid in self.cgroup.pids()? {
            // SAFETY: kill takes no pointer. It fails for a process that has just ended.
            unsafe { libc::kill(pid, signal) };
        }
        Ok(())
    }

    /// Ends every process, and waits until what they wrote is on the host.
    pub fn stop(&self) {
        if let Err(error) = self.cgroup.kill() {
            log(&sys::describe(&error.context("stop a container")));
        }
        files::write_back();
        drop(std::mem::take(&mut *sys::lock(&self.disks)));
    }

    /// Frees the ID.
    pub fn remove(self: Arc<Self>) {
        host_sockets::forget(&self.id);
        sys::lock(&CONTAINERS).remove(&self.id);
    }
}

fn owner(namespace: &Namespace) -> Result<Option<Arc<Container>>> {
    match namespace {
        Namespace::New => Ok(None),
        Namespace::Of(id) => find(id).map(Some).context("join a namespace"),
    }
}

/// Joins namespaces of `owner`, or makes new ones.
fn enter(kinds: Kind, owner: Option<&Container>) -> Result<()> {
    match owner {
        Some(owner) => move_into_thread_name_spaces(owner.pidfd.as_fd(), kinds)
            .with_context(|| format!("join the namespaces of container {}", owner.id)),
        None => {
            let flags = UnshareFlags::from_bits_retain(kinds.bits());
            // SAFETY: these flags name namespaces only; the descriptor table stays shared.
            unsafe { rustix::thread::unshare_unsafe(flags) }.context("create namespaces")
        }
    }
}

fn configure_kernel(spec: &protocol::Container) -> Result<()> {
    if let Some(name) = &spec.hostname {
        sethostname(name.as_bytes()).context("set the hostname")?;
    }
    if let Some(name) = &spec.domainname {
        setdomainname(name.as_bytes()).context("set the domain name")?;
    }
    for (key, value) in &spec.sysctls {
        sys::set(sysctl_path(key), value).with_context(|| format!("set sysctl {key}"))?;
    }
    Ok(())
}

/// The first separator in a key decides which one it uses, since an interface's name can hold dots.
fn sysctl_path(key: &str) -> String {
    let dotted = key.chars().find(|c| matches!(c, '.' | '/')) == Some('.');
    let swap = |c| match c {
        '.' if dotted => '/',
        '/' if dotted => '.',
        other => other,
    };
    format!("/proc/sys/{}", key.chars().map(swap).collect::<String>())
}

struct Sessions {
    open: usize,
    closing: bool,
}

static SESSIONS: Mutex<Sessions> = Mutex::new(Sessions {
    open: 0,
    closing: false,
});
static SESSION_ENDED: Condvar = Condvar::new();

/// Held for the length of a session, so that a shutdown lets it report its end.
pub struct Busy(());

impl Busy {
    pub fn new() -> Result<Self> {
        let mut sessions = sys::lock(&SESSIONS);
        ensure!(!sessions.closing, "the VM is shutting down");
        sessions.open += 1;
        Ok(Self(()))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        sys::lock(&SESSIONS).open -= 1;
        SESSION_ENDED.notify_all();
    }
}

/// Stops every container for good, and gives their sessions `limit` to end.
pub fn stop_all(limit: Duration) {
    sys::lock(&SESSIONS).closing = true;
    let containers: Vec<_> = sys::lock(&CONTAINERS).values().cloned().collect();
    containers.iter().for_each(|container| container.stop());
    drop(SESSION_ENDED.wait_timeout_while(sys::lock(&SESSIONS), limit, |s| s.open > 0));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysctl_keys_take_either_separator() {
        let path = "/proc/sys/net/ipv4/conf/eth0.1/rp_filter";
        assert_eq!(sysctl_path("net.ipv4.conf.eth0/1.rp_filter"), path);
        assert_eq!(sysctl_path("net/ipv4/conf/eth0.1/rp_filter"), path);
    }
}
