//! The handles that the commands hang on.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use runxc_error::{Context, Error, Result, Status};
use runxc_monitor::{self as monitor, Client};
use runxc_protocol::{Reply, Request};
use runxc_sandbox::{Member, Sandbox, SandboxRecord};
use runxc_spec::{OCI_VERSION, State};
use runxc_sys::process::Process;

use crate::store::{Lock, Record, StateDir};

/// A set of containers with distinct IDs.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// The directory of their state.
    pub root: PathBuf,
}

/// A container as it was when opened, or last changed through this handle.
#[derive(Debug)]
pub struct Container {
    pub(crate) runtime: Runtime,
    pub(crate) dir: StateDir,
    pub(crate) record: Record,
}

impl Runtime {
    /// /run/runxc for the machine's root, and a directory in `XDG_RUNTIME_DIR` for anyone else.
    pub fn default_root() -> PathBuf {
        runxc_sys::runtime_dir().join("runxc")
    }

    pub fn open(&self, id: &str) -> Result<Container> {
        let dir = StateDir::new(&self.root, id)?;
        Ok(Container {
            runtime: self.clone(),
            record: dir.load()?,
            dir,
        })
    }

    /// In the order of their IDs. One whose record cannot be read is left out, with a warning.
    pub fn list(&self) -> Result<Vec<Container>> {
        let entries = match std::fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.context(format_args!("cannot list {}", self.root.display()))?,
        };
        let mut containers = Vec::new();
        for entry in entries
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|t| t.is_dir()))
        {
            match self.open(&entry.file_name().to_string_lossy()) {
                Ok(container) => containers.push(container),
                Err(Error::NotFound(_) | Error::InvalidId(_)) => {}
                Err(error) => log::warn!("{error}"),
            }
        }
        containers.sort_by(|a, b| a.record.id.cmp(&b.record.id));
        Ok(containers)
    }
}

impl Container {
    pub fn status(&self) -> Status {
        self.record.current_status()
    }

    pub fn state(&self) -> State {
        let status = self.status();
        let proxy = self.record.proxy.filter(|_| status != Status::Stopped);
        State {
            oci_version: OCI_VERSION.to_owned(),
            id: self.record.id.clone(),
            pid: proxy.map_or(0, |process| process.pid),
            status,
            bundle: self.record.bundle.clone(),
            annotations: self.record.annotations.clone(),
        }
    }

    /// Also once the proxy has ended, for the parent that has yet to wait for it.
    pub fn proxy_pid(&self) -> i32 {
        self.record.proxy.map_or(0, |process| process.pid)
    }

    pub fn rootfs(&self) -> &Path {
        &self.record.rootfs
    }

    pub fn created(&self) -> SystemTime {
        self.record.created
    }

    /// Locks the container and rereads its record, whose status must be one of `allowed`.
    pub(crate) fn lock_for(&mut self, verb: &'static str, allowed: &[Status]) -> Result<Lock> {
        let lock = self.dir.lock()?;
        self.record = self.dir.load()?;
        self.require(verb, allowed)?;
        Ok(lock)
    }

    pub(crate) fn require(&self, verb: &'static str, allowed: &[Status]) -> Result<()> {
        match self.status() {
            status if allowed.contains(&status) => Ok(()),
            status => Err(Error::WrongStatus { verb, status }),
        }
    }

    pub(crate) fn set_status(&mut self, status: Status, lock: &Lock) -> Result<()> {
        self.record.status = status;
        self.dir.save(&self.record, lock)
    }

    pub(crate) fn proxy(&self) -> Result<Process> {
        self.record.proxy.ok_or(Error::NotRunning)
    }

    pub(crate) fn sandbox_record(&self) -> Result<&SandboxRecord> {
        self.record.sandbox.as_ref().ok_or(Error::NotRunning)
    }

    pub fn network_namespace(&self) -> Result<std::fs::File> {
        let namespace = self.proxy()?.namespace("net");
        namespace.context("cannot open the container's network namespace")
    }

    pub(crate) fn guest_name(&self) -> String {
        self.record.guest_name.clone()
    }

    /// The other containers that are using this one's VM.
    pub(crate) fn neighbours(&self) -> Result<Vec<Self>> {
        let monitor = self.sandbox_record()?.monitor;
        let mut all = self.runtime.list()?;
        all.retain(|other| {
            other.record.id != self.record.id
                && other.sandbox_record().is_ok_and(|vm| vm.monitor == monitor)
                && other.status() != Status::Stopped
        });
        Ok(all)
    }

    /// Its VM, with this container first. That reads every record, so a request of the container
    /// alone uses [`ask`](Self::ask).
    pub(crate) fn sandbox(&self) -> Result<Sandbox> {
        self.sandbox_with(&self.neighbours()?)
    }

    pub(crate) fn sandbox_with(&self, neighbours: &[Self]) -> Result<Sandbox> {
        let members = [self]
            .into_iter()
            .chain(neighbours)
            .map(|container| Member {
                name: container.guest_name(),
                status: container.status(),
                proxy: container.record.proxy,
                cgroup: container.record.cgroup.clone(),
                network_socket: container.dir.network_socket(),
            });
        let (record, socket) = (self.sandbox_record()?.clone(), self.dir.monitor_socket());
        Ok(Sandbox::open(record, socket, members.collect()))
    }

    /// A new connection to guest-init.
    pub(crate) fn connect(&self, limit: Duration) -> Result<UnixStream> {
        Client::connect(&self.dir.monitor_socket(), limit)?.guest(limit)
    }

    pub(crate) fn ask(&self, request: &Request, limit: Duration) -> Result<Reply> {
        monitor::call(&mut self.connect(limit)?, request)
    }
}
