//! The handles that the verbs hang on.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use runxc_protocol::{Reply, Request};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::monitor::{self, Client};
use crate::store::{Folder, Lock, Record, Vm};
use crate::sys::process::Process;

/// The newest version of the OCI runtime specification that runxc implements.
pub const OCI_VERSION: &str = "1.2.0";

/// A set of containers with distinct IDs.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// The folder of their state.
    pub root: PathBuf,
}

/// A container as it was when opened, or last changed through this handle.
#[derive(Debug)]
pub struct Container {
    pub(crate) runtime: Runtime,
    pub(crate) folder: Folder,
    pub(crate) record: Record,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

/// The state that the OCI specification defines.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub oci_version: String,
    pub id: String,
    /// The stand-in's, or 0 if there is none.
    pub pid: i32,
    pub status: Status,
    pub bundle: PathBuf,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Runtime {
    /// /run/runxc for the machine's root, and a folder in `XDG_RUNTIME_DIR` for anyone else.
    pub fn default_root() -> PathBuf {
        let own = std::env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty());
        let own = own.filter(|_| !crate::sys::privileges::is_host_root());
        PathBuf::from(own.unwrap_or("/run".into())).join("runxc")
    }

    pub fn open(&self, id: &str) -> Result<Container> {
        let folder = Folder::new(&self.root, id)?;
        Ok(Container {
            runtime: self.clone(),
            record: folder.load()?,
            folder,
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
        let stand_in = self.record.stand_in.filter(|_| status != Status::Stopped);
        State {
            oci_version: OCI_VERSION.to_owned(),
            id: self.record.id.clone(),
            pid: stand_in.map_or(0, |process| process.pid),
            status,
            bundle: self.record.bundle.clone(),
            annotations: self.record.annotations.clone(),
        }
    }

    /// Also once the stand-in has ended, for the parent that has yet to wait for it.
    pub fn stand_in_pid(&self) -> i32 {
        self.record.stand_in.map_or(0, |process| process.pid)
    }

    pub fn rootfs(&self) -> &Path {
        &self.record.rootfs
    }

    pub fn created(&self) -> SystemTime {
        self.record.created
    }

    /// Locks the container and rereads its record, whose status must be one of `allowed`.
    pub(crate) fn lock_for(&mut self, verb: &'static str, allowed: &[Status]) -> Result<Lock> {
        let lock = self.folder.lock()?;
        self.record = self.folder.load()?;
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
        self.folder.save(&self.record, lock)
    }

    pub(crate) fn stand_in(&self) -> Result<Process> {
        self.record.stand_in.ok_or(Error::NotRunning)
    }

    pub(crate) fn vm(&self) -> Result<&Vm> {
        self.record.vm.as_ref().ok_or(Error::NotRunning)
    }

    pub fn network_namespace(&self) -> Result<std::fs::File> {
        let namespace = self.stand_in()?.namespace("net");
        namespace.context("cannot open the container's network namespace")
    }

    pub(crate) fn guest_name(&self) -> String {
        self.record.guest_name.clone()
    }

    /// The other containers that are using this one's VM.
    pub(crate) fn neighbours(&self) -> Result<Vec<Self>> {
        let monitor = self.vm()?.monitor;
        let mut all = self.runtime.list()?;
        all.retain(|other| {
            other.record.id != self.record.id
                && other.vm().is_ok_and(|vm| vm.monitor == monitor)
                && other.status() != Status::Stopped
        });
        Ok(all)
    }

    /// A new connection to guest-init.
    pub(crate) fn connect(&self, limit: Duration) -> Result<UnixStream> {
        Client::connect(&self.folder.monitor_socket(), limit)?.guest(limit)
    }

    pub(crate) fn ask(&self, request: &Request, limit: Duration) -> Result<Reply> {
        monitor::call(&mut self.connect(limit)?, request)
    }
}
