//! The VM as an object: how it starts, is reached, is frozen and ends.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use runxc_error::{Context, Error, Result, Status};
use runxc_monitor::{Client, Hold, TIME_LIMIT};
use runxc_network::Lease;
use runxc_network::identity::Addresses;
use runxc_spec::VmResources;
use runxc_sys::FileId;
use runxc_sys::process::Process;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::clone_guard::CloneGuard;
use crate::launcher::Launcher;

/// How long the host's kernel may take to end a process. It may have a VM's memory to free.
const DYING: Duration = Duration::from_secs(60);

/// One VM, with its jail, cgroup, network and containers.
///
/// One from a [`Template`](crate::Template) is killed when dropped. Any other runs for as long as
/// the proxy of one of its containers does.
pub struct Sandbox {
    /// The jail is this process's root.
    pub(crate) monitor: Process,
    pub(crate) resources: VmResources,
    pub(crate) network: Network,
    /// The first is the one that a command is about.
    pub(crate) containers: Vec<Member>,
    pub(crate) access: Access,
    /// Among its launcher's VMs.
    pub(crate) serial: u64,
    pub(crate) guard: Option<CloneGuard>,
}

/// A container, as its sandbox knows it.
#[derive(Clone)]
pub struct Member {
    /// In the guest, and in the jail.
    pub name: String,
    pub status: Status,
    pub proxy: Option<Process>,
    /// The monitor is in that of one member.
    pub cgroup: Cgroup,
    /// Only the container that started the VM listens there.
    pub network_socket: PathBuf,
}

pub(crate) enum Network {
    /// None, or a namespace that ends with the containers.
    Private,
    Engine {
        path: PathBuf,
        id: FileId,
    },
    Bridge(#[expect(dead_code, reason = "dropping it frees the address")] Lease),
}

pub(crate) enum Access {
    Socket(PathBuf),
    /// A connection that keeps the VM running.
    Held(Arc<Client>),
}

/// What is stored of a sandbox: the same in the records of all its containers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub monitor: Process,
    #[serde(rename = "shape")]
    pub resources: VmResources,
    /// The engine's network namespace, if it gave one.
    pub network: Option<PathBuf>,
    pub network_id: FileId,
}

impl Sandbox {
    /// Starts the launcher's VM, with no container yet. A guest that boots, or is a boot template's
    /// clone, runs at once. Any other waits to be filled, by [`load`](Self::load) or [`receive`](Self::receive).
    pub fn start(launcher: &Launcher, resources: VmResources) -> Result<Self> {
        let (monitor, serial, holder) = launcher.start_monitor()?;
        Ok(Self {
            monitor,
            resources,
            network: Network::Private,
            containers: Vec::new(),
            access: Access::Held(holder.into()),
            serial,
            guard: None,
        })
    }

    /// One that an earlier command started. There must be at least one container.
    pub fn open(record: SandboxRecord, socket: PathBuf, containers: Vec<Member>) -> Self {
        let engine = |path| Network::Engine {
            path,
            id: record.network_id,
        };
        Self {
            monitor: record.monitor,
            resources: record.resources,
            network: record.network.map_or(Network::Private, engine),
            containers,
            access: Access::Socket(socket),
            serial: 0,
            guard: None,
        }
    }

    pub fn monitor(&self) -> Process {
        self.monitor
    }

    pub fn resources(&self) -> &VmResources {
        &self.resources
    }

    pub(crate) fn subject(&self) -> Result<&Member> {
        self.containers.first().ok_or(Error::NotRunning)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.containers.len() > 1
    }

    /// The cgroup that the monitor is in, if it is a container's.
    pub fn cgroup(&self) -> Option<&Cgroup> {
        let mut cgroups = self.containers.iter().map(|member| &member.cgroup);
        cgroups.find(|cgroup| cgroup.members().contains(&self.monitor.pid))
    }

    pub(crate) fn connect(&self, limit: Duration) -> Result<Arc<Client>> {
        match &self.access {
            Access::Socket(path) => Client::connect(path, limit).map(Arc::new),
            Access::Held(holder) => Ok(holder.clone()),
        }
    }

    /// Connects to TCP ports on the guest's loopback, and does not keep a clone alive.
    pub fn dialler(&self) -> impl Fn(u16) -> Result<UnixStream> + Send + use<> {
        let monitor = self.connect(TIME_LIMIT).map_err(|error| error.to_string());
        move |port| monitor.clone().map_err(Error::Failed)?.dial(port)
    }

    /// A new connection to guest-init.
    pub fn connect_to_guest(&self) -> Result<UnixStream> {
        self.connect(TIME_LIMIT)?.guest(TIME_LIMIT)
    }

    /// For the proxy of a new container, after [`start`](Self::start) or [`join`](Self::join).
    pub fn share_hold(&self) -> Result<Hold> {
        self.connect(TIME_LIMIT)?.share_hold()
    }

    /// Waits for the monitor to jail itself, and returns the jail's mount namespace. From then on
    /// only the proxies hold the VM, and this reaches it through `socket`.
    pub fn open_jail(&mut self, socket: PathBuf) -> Result<File> {
        self.connect(TIME_LIMIT)?.hold()?;
        self.access = Access::Socket(socket);
        self.monitor
            .namespace("mnt")
            .context("cannot open the VM's jail")
    }

    /// Fills the VM from its snapshot.
    pub fn load(&self) -> Result<()> {
        self.connect(TIME_LIMIT)?.load()
    }

    /// Fails if the VM has ended.
    pub fn check_alive(&self) -> Result<()> {
        self.connect(TIME_LIMIT)?.hold()
    }

    /// Freezes the VM on the host, whatever the guest does, unless other containers need it.
    pub fn freeze(&self) -> Result<()> {
        match self.is_shared() {
            true => Ok(()),
            false => self.subject()?.cgroup.set_frozen(true),
        }
    }

    pub fn thaw(&self) -> Result<()> {
        match self.subject()?.cgroup.set_frozen(false) {
            // The cgroup has been removed already.
            Err(error) if error.os_code() == Some(libc::ENOENT) => Ok(()),
            thawed => thawed,
        }
    }

    /// Ends a paused VM that lives on elsewhere, in a way that no proxy reports as a kill.
    pub fn retire(&self, grace: Duration) -> Result<()> {
        let asked = self.connect(grace).and_then(|monitor| monitor.retire());
        match asked.unwrap_or(false) && self.monitor.ends_within(grace) {
            true => Ok(()),
            false => kill_and_wait(self.monitor),
        }
    }

    /// Kills the VM, and cleans the engine's network namespace up. That also loses `departing`.
    pub fn end(&self, departing: &Addresses) -> Result<()> {
        kill_and_wait(self.monitor)?;
        // A path such as /proc/PID/ns/net may name another namespace by now.
        if let Network::Engine { path, id } = &self.network
            && File::open(path)
                .and_then(|file| FileId::of(&file))
                .is_ok_and(|now| now == *id)
            && let Err(error) = runxc_network::clean_up(path, departing)
        {
            log::warn!("{}", Error::flatten(error));
        }
        Ok(())
    }
}

pub fn kill_and_wait(process: Process) -> Result<()> {
    process
        .signal(Signal::KILL)
        .context(format_args!("cannot kill process {}", process.pid))?;
    match process.ends_within(DYING) {
        true => Ok(()),
        false => Err(Error::Failed(format!(
            "process {} outlived SIGKILL",
            process.pid
        ))),
    }
}
