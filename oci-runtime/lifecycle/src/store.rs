//! What is kept of a container between commands, in ROOT/ID.
//!
//! Whatever is made for a container is recorded first, or ends by itself when its maker does. So
//! `delete --force` can clean up after a command that was killed at any point.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use oci_spec::runtime::Hooks;
use runxc_error::{Context, Error, Result, Status};
use runxc_network::identity::Addresses;
use runxc_protocol::Stdio;
use runxc_sandbox::{Cgroup, SandboxRecord};
use runxc_spec::{Spec, json};
use runxc_sys::FileId;
use runxc_sys::process::Process;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raise this when an older runxc would misread a record.
pub const VERSION: u32 = 1;

const RECORD: &str = "state.json";
const STAGED: &str = "state.new";
const CONFIG: &str = "config.json";
pub const NOTIFY_SOCKET: &str = "notify.sock";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub id: String,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub annotations: BTreeMap<String, String>,
    pub created: SystemTime,
    /// As last set. Whether the container has stopped since, its proxy tells.
    pub status: Status,
    pub creator: Process,
    #[serde(rename = "stand_in")]
    pub proxy: Option<Process>,
    pub cgroup: Cgroup,
    /// The container's name in the guest, and its directory in the jail. Only its copies share it.
    pub guest_name: String,
    #[serde(rename = "vm")]
    pub sandbox: Option<SandboxRecord>,
    pub stdio: Stdio,
    /// What `update` has changed, in the form of `linux.resources`.
    pub updates: serde_json::Value,
    /// It is paused because another host may be running it.
    pub is_handed_over: bool,
    /// The addresses that its network namespace loses with it.
    pub departing: Addresses,
    /// Where it has volumes mounted. The first release did not record that.
    #[serde(default)]
    pub volumes: Option<Vec<String>>,
    /// An engine has made it, and it waits for a migration to fill its VM.
    #[serde(default)]
    pub is_arriving: bool,
}

impl Record {
    pub fn current_status(&self) -> Status {
        let witness = match self.status {
            Status::Creating => Some(self.creator),
            _ => self.proxy,
        };
        match witness.is_some_and(Process::is_alive) {
            true => self.status,
            false => Status::Stopped,
        }
    }
}

/// A container's directory.
#[derive(Clone, Debug)]
pub struct StateDir {
    id: String,
    path: PathBuf,
}

/// Keeps other commands from changing the container.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] File);

/// A record that is written, and that readers do not see yet.
pub struct Staged(StateDir);

impl Staged {
    pub fn publish(self) -> Result<()> {
        let [staged, record] = [STAGED, RECORD].map(|name| self.0.path.join(name));
        self.0.found(fs::rename(staged, record), "write")
    }
}

impl StateDir {
    pub fn new(root: &Path, id: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
        if !(1..=255).contains(&id.len()) || !id.chars().all(allowed) || id == "." || id == ".." {
            return Err(Error::InvalidId(id.to_owned()));
        }
        Ok(Self {
            id: id.to_owned(),
            path: root.join(id),
        })
    }

    /// Makes the directory, which must not exist, and locks it.
    pub fn claim(&self) -> Result<Lock> {
        let mut builder = DirBuilder::new();
        builder.mode(0o700);
        let root = self.path.parent().unwrap_or(&self.path);
        let made = builder.recursive(true).create(root);
        made.context(format_args!("cannot make {}", root.display()))?;
        match builder.recursive(false).create(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::Exists(self.id.clone()))
            }
            made => {
                made.context(format_args!("cannot make {}", self.path.display()))?;
                self.lock()
            }
        }
    }

    pub fn lock(&self) -> Result<Lock> {
        let dir = self.found(File::open(&self.path), "open")?;
        self.found(dir.lock(), "lock")?;
        // The holder that we waited for may have deleted it.
        let current = self.found(
            File::open(&self.path).and_then(|now| FileId::of(&now)),
            "open",
        )?;
        match FileId::of(&dir).is_ok_and(|locked| locked == current) {
            true => Ok(Lock(dir)),
            false => Err(Error::NotFound(self.id.clone())),
        }
    }

    pub fn load(&self) -> Result<Record> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = self.path.join(RECORD);
        let text = self.found(fs::read(&path), "read")?;
        let name = path.to_string_lossy();
        match json::parse::<Versioned>(&text, &name)?.version {
            VERSION => json::parse(&text, &name),
            other => Err(Error::refused(
                format!("state version {other} of container {}", self.id),
                format!("this runxc reads version {VERSION}; use the one that created it"),
            )),
        }
    }

    /// Readers take no lock, and see the old record or the new one.
    pub fn save(&self, record: &Record, lock: &Lock) -> Result<()> {
        self.stage(record, lock)?.publish()
    }

    /// The part of a [`save`](Self::save) that needs space. No other may come before its end.
    pub fn stage(&self, record: &Record, _: &Lock) -> Result<Staged> {
        let text = serde_json::to_vec(record).context("cannot encode the container's state")?;
        self.found(fs::write(self.path.join(STAGED), text), "write")?;
        Ok(Staged(self.clone()))
    }

    /// Later changes to the bundle must not affect the container.
    pub fn save_config(&self, text: &[u8]) -> Result<()> {
        self.found(fs::write(self.path.join(CONFIG), text), "write")
    }

    pub fn config(&self) -> Result<Spec> {
        self.part_of_config()
    }

    /// Skips the rest, which for an engine's config is long.
    pub fn hooks(&self) -> Result<Hooks> {
        #[derive(Deserialize)]
        struct Part {
            hooks: Option<Hooks>,
        }
        Ok(self.part_of_config::<Part>()?.hooks.unwrap_or_default())
    }

    fn part_of_config<T: DeserializeOwned>(&self) -> Result<T> {
        json::parse(
            &self.found(fs::read(self.path.join(CONFIG)), "read")?,
            CONFIG,
        )
    }

    /// Every container of a VM has a hard link to its monitor's socket.
    pub fn monitor_socket(&self) -> PathBuf {
        self.path.join("monitor.sock")
    }

    /// Only the container that started the VM has one.
    pub fn network_socket(&self) -> PathBuf {
        self.path.join("network.sock")
    }

    /// Only a container that notifies has it.
    pub fn notify_dir(&self) -> PathBuf {
        self.path.join("notify")
    }

    /// Removes only what runxc puts there: `--root` may have been given a directory of other things.
    pub fn remove(&self, _: &Lock) -> Result<()> {
        let files = [CONFIG, STAGED, RECORD].map(|name| self.path.join(name));
        for path in [
            self.monitor_socket(),
            self.network_socket(),
            self.notify_dir().join(NOTIFY_SOCKET),
        ]
        .iter()
        .chain(&files)
        {
            // Not every container has each. One that stays shows in the next step.
            let _ = fs::remove_file(path);
        }
        let _ = fs::remove_dir(self.notify_dir());
        self.found(fs::remove_dir(&self.path), "remove")
    }

    fn found<T>(&self, result: std::io::Result<T>, verb: &str) -> Result<T> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::NotFound(self.id.clone()))
            }
            other => other.context(format_args!(
                "cannot {verb} the state in {}",
                self.path.display()
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_single_names() {
        for id in ["", ".", "..", "a/b", "a b", "é", &"x".repeat(256)] {
            assert!(StateDir::new(Path::new("/"), id).is_err(), "{id}");
        }
        assert!(StateDir::new(Path::new("/"), "A.b_c+d-9").is_ok());
    }

    #[test]
    fn a_newer_record_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let dir = StateDir::new(root.path(), "c").unwrap();
        let _lock = dir.claim().unwrap();
        assert!(matches!(dir.claim(), Err(Error::Exists(_))));
        assert!(matches!(dir.load(), Err(Error::NotFound(_))));
        fs::write(root.path().join("c/state.json"), r#"{"version": 2}"#).unwrap();
        assert!(
            dir.load()
                .unwrap_err()
                .to_string()
                .contains("state version 2")
        );
    }
}
