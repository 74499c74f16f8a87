//! What forks or runs hooks is done by a new process of this program, which has one thread and
//! waits for its own children. The two talk in lines of JSON, on the helper's descriptor 3.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use runxc_lifecycle::{Launch, Options, Runtime};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, Lines};

use crate::bundle::{self, Bundle, Mount};
use crate::streams::pass_from_3;

pub const ACTION: &str = "helper";

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub namespace: String,
    pub id: String,
    pub bundle: PathBuf,
    pub job: Job,
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// The container then lives as long as the connection.
    Create {
        root: Vec<Mount>,
        snapshot: Option<PathBuf>,
    },
    Start,
    Exec(Vec<u8>),
    Update(Vec<u8>),
    Checkpoint {
        folder: PathBuf,
        exit: bool,
    },
    Delete,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Warning(String),
    /// With the ID of a new stand-in, or 0.
    Done(i32),
    Failed(String),
}

pub type Notices = Lines<tokio::io::BufReader<tokio::net::UnixStream>>;

/// Returns a process ID or 0, and the connection, which a new container's stand-in has taken over.
pub async fn call(order: &Order, stdio: [OwnedFd; 3]) -> Result<(i32, Notices)> {
    let (mut ours, theirs) = tokio::net::UnixStream::pair()?;
    let theirs = theirs.into_std()?;
    theirs.set_nonblocking(false)?;
    {
        let [stdin, stdout, stderr] = stdio;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(env!("CARGO_PKG_NAME")).arg(ACTION);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        pass_from_3(&mut command, [theirs.into()])?;
        command.spawn().context("cannot start a helper")?;
    }
    ours.write_all(&line(order)?).await?;
    let mut lines = tokio::io::BufReader::new(ours).lines();
    while let Some(text) = lines.next_line().await? {
        // A restored container may have news before the helper has.
        match serde_json::from_str(&text) {
            Ok(Report::Done(pid)) => return Ok((pid, lines)),
            Ok(Report::Failed(message)) => bail!(message),
            Ok(Report::Warning(message)) => log::warn!("{}: {message}", order.id),
            Err(_) => {}
        }
    }
    bail!("the shim's helper was killed")
}

/// Logs a line of the notices, if it is a stand-in's complaint.
pub fn log_notice(id: &str, text: &str) {
    if let Ok(Report::Warning(message)) = serde_json::from_str(text) {
        log::warn!("{id}: {message}");
    }
}

fn line(message: &impl Serialize) -> Result<Vec<u8>> {
    Ok([serde_json::to_vec(message)?, b"\n".into()].concat())
}

/// The life of the helper. Its stderr is the container's, so it logs through the shim.
pub fn run() -> Result<()> {
    static SHIM: OnceLock<Shim> = OnceLock::new();
    ensure!(
        Path::new("/proc/self/fd/3").exists(),
        "only the shim runs this"
    );
    // SAFETY: it is open, and nothing else in this new process knows of it.
    let connection = unsafe { UnixStream::from_raw_fd(3) };
    fcntl_setfd(&connection, FdFlags::CLOEXEC)?;
    let shim = SHIM.get_or_init(|| Shim(connection));
    log::set_logger(shim).map_err(anyhow::Error::msg)?;
    runxc_lifecycle::log_from_stand_ins(shim.0.as_fd());
    log::set_max_level(log::LevelFilter::Warn);

    let mut text = String::new();
    BufReader::new(&shim.0).read_line(&mut text)?;
    shim.tell(&match perform(serde_json::from_str(&text)?, &shim.0) {
        Ok(pid) => Report::Done(pid),
        Err(error) => Report::Failed(format!("{error:#}")),
    });
    Ok(())
}

fn perform(order: Order, shim: &UnixStream) -> Result<i32> {
    let (runtime, id, folder) = (bundle::runtime(&order.namespace), &order.id, &order.bundle);
    match order.job {
        Job::Create { root, snapshot } => {
            let created = bundle::mount_root(folder, &root)
                .and_then(|()| create(&runtime, id, folder, snapshot, shim));
            return created.inspect_err(|_| drop(bundle::unmount_root(folder)));
        }
        Job::Exec(process) => {
            let process = serde_json::from_slice(&process).context("invalid process")?;
            return Ok(runtime.open(id)?.exec(process, &Launch::default())?);
        }
        Job::Start => runtime.open(id)?.start()?,
        Job::Update(resources) => {
            let resources = runxc_lifecycle::read_resources(&resources[..])?;
            runtime.open(id)?.update(&resources)?;
        }
        Job::Checkpoint { folder, exit } => runtime.open(id)?.checkpoint(&folder, !exit)?,
        Job::Delete => {
            runtime.delete(id, true)?;
            bundle::unmount_root(folder)?;
        }
    }
    Ok(0)
}

fn create(
    runtime: &Runtime,
    id: &str,
    folder: &Path,
    snapshot: Option<PathBuf>,
    shim: &UnixStream,
) -> Result<i32> {
    let bundle = Bundle::read(folder)?;
    let options = Options {
        cgroups: bundle.cgroup_manager(),
        is_sandbox: bundle.is_sandbox(),
        supervisor: Some(shim.try_clone()?),
        ..Options::default()
    };
    let container = match snapshot {
        Some(snapshot) => runtime.restore(id, folder, options, &snapshot)?,
        None => runtime.create(id, folder, options)?,
    };
    Ok(container.stand_in_pid())
}

struct Shim(UnixStream);

impl Shim {
    fn tell(&self, report: &Report) {
        // If the shim has gone, nobody is left to tell.
        let _ = line(report).map(|line| (&self.0).write_all(&line));
    }
}

impl log::Log for Shim {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.tell(&Report::Warning(record.args().to_string()));
    }

    fn flush(&self) {}
}
