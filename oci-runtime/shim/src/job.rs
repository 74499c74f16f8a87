//! What makes the proxy of a container or a process. It blocks, so it has a thread to itself.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use runxc_lifecycle::{Container, Launch, LogFormat, Options, ProxyIo, Runtime};
use serde::Deserialize;

use crate::bundle::Bundle;
use crate::rootfs::{self, Mount};

pub enum Job {
    Create {
        root: Vec<Mount>,
        snapshot: Option<PathBuf>,
    },
    /// With the process as JSON.
    Exec(Vec<u8>),
}

/// The container that a job is for.
pub struct Subject {
    pub runtime: Runtime,
    pub id: String,
    pub bundle: PathBuf,
}

impl Subject {
    pub fn open(&self) -> runxc_lifecycle::Result<Container> {
        self.runtime.open(&self.id)
    }
}

impl Job {
    /// Returns the proxy's process ID. The proxy writes its log and its OOM notices to `notices`, and
    /// a container lives only as long as the other end of that.
    pub fn run(self, subject: &Subject, stdio: [OwnedFd; 3], notices: UnixStream) -> Result<i32> {
        let io = ProxyIo::default()
            .stdio(stdio)
            .log(notices.try_clone()?.into(), LogFormat::Json);
        match self {
            Self::Create { root, snapshot } => rootfs::mount_root(&subject.bundle, &root)
                .and_then(|()| create(subject, snapshot.as_deref(), io, notices))
                .inspect_err(|_| drop(rootfs::unmount_root(&subject.bundle))),
            Self::Exec(process) => {
                let process = serde_json::from_slice(&process).context("invalid process")?;
                Ok(subject.open()?.exec_with(process, &Launch::default(), io)?)
            }
        }
    }
}

fn create(
    subject: &Subject,
    snapshot: Option<&Path>,
    io: ProxyIo,
    shim: UnixStream,
) -> Result<i32> {
    let bundle = Bundle::read(&subject.bundle)?;
    let options = Options {
        cgroups: bundle.cgroup_manager(),
        is_sandbox: bundle.is_sandbox(),
        supervisor: Some(shim),
        ..Options::default()
    };
    let builder = subject
        .runtime
        .builder(&subject.id, &subject.bundle)
        .options(options)
        .io(io);
    let container = match snapshot {
        Some(snapshot) => builder.restore(snapshot)?,
        None => builder.create()?,
    };
    Ok(container.proxy_pid())
}

/// Logs a line of the notices, if it is an entry of the proxy's log.
pub fn log_notice(id: &str, line: &str) {
    #[derive(Deserialize)]
    struct Entry {
        msg: String,
    }
    if let Ok(Entry { msg }) = serde_json::from_str(line) {
        log::warn!("{id}: {msg}");
    }
}
