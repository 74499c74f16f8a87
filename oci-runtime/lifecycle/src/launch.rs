//! Starts the stand-in and the monitor in their cgroup and namespaces.
//!
//! A short-lived launcher enters what they have in common, and forks them. Each helper moves on
//! only when the calling command says so, and exits if that command has gone.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::Command;

use oci_spec::runtime::LinuxIdMapping;
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use crate::config::{Namespaces, UserNamespace};
use crate::error::{Context, Error, Result};
use crate::monitor::Monitor;
use crate::stand_in::StandIn;
use crate::store::FileId;
use crate::sys::channel::{self, Channel};
use crate::sys::fork;
use crate::sys::process::Process;
use crate::trace;

#[derive(Debug, Serialize, Deserialize)]
enum Report {
    /// A step is done. One that forks gives the new process.
    Done(Option<i32>),
    Warning(String),
    /// For the trace.
    Step(String),
    Failed(String),
}

/// The calling command's end of the dialogue.
pub struct Director(Channel);

/// The end that the helpers use, one after another.
pub struct Helper(Channel);

pub fn dialogue() -> Result<(Director, Helper)> {
    let (director, helper) = Channel::pair().context("cannot make a socket")?;
    Ok((Director(director), Helper(helper)))
}

impl Director {
    pub fn proceed(&self, fd: Option<BorrowedFd>) -> Result<()> {
        match self.0.send_with(&(), fd) {
            // It has gone, and may have said why.
            Err(error) if channel::is_closed(&error) => self.done().and(Err(gone())),
            sent => sent.context("cannot reach a process of the container"),
        }
    }

    pub fn done(&self) -> Result<()> {
        self.next().map(drop)
    }

    pub fn forked(&self) -> Result<Process> {
        let pid = self.next()?.ok_or_else(gone)?;
        // If it has gone, it may have said why.
        Process::find(pid).or_else(|_| self.done().and(Err(gone())))
    }

    fn next(&self) -> Result<Option<i32>> {
        loop {
            match self.0.receive() {
                Ok(Report::Done(pid)) => return Ok(pid),
                Ok(Report::Warning(message)) => log::warn!("{message}"),
                Ok(Report::Step(name)) => trace::step(name),
                Ok(Report::Failed(message)) => return Err(Error::Failed(message)),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(_) => return Err(gone()),
            }
        }
    }
}

fn gone() -> Error {
    Error::Failed("a process of the container was killed while it was being set up".into())
}

impl Helper {
    /// Waits to be told to proceed.
    pub fn wait(&self) -> Result<Option<OwnedFd>> {
        let ((), fd) = self.0.receive_with().context("runxc has gone")?;
        Ok(fd)
    }

    pub fn done(&self) -> Result<()> {
        self.0.send(&Report::Done(None)).context("runxc has gone")
    }

    pub fn warn(&self, message: String) {
        self.tell(&Report::Warning(message));
    }

    pub fn step(&self, name: &str) {
        self.tell(&Report::Step(name.into()));
    }

    /// As [`done`](Self::done), for a helper that goes on without the command.
    pub fn done_for_good(&self) {
        self.tell(&Report::Done(None));
    }

    fn tell(&self, report: &Report) {
        // If the command has gone, a helper that still needs it finds out when it next waits.
        let _ = self.0.send(report);
    }

    /// Reports a failure, and returns the status to exit with.
    pub fn fail(&self, error: &Error) -> u8 {
        self.tell(&Report::Failed(
            error.to_string().chars().take(10_000).collect(),
        ));
        fork::FAILED
    }

    fn fork(&self, child: impl FnOnce() -> u8) -> Result<()> {
        let pid = fork::fork(child).context("cannot fork")?.as_raw_pid();
        self.0
            .send(&Report::Done(Some(pid)))
            .context("runxc has gone")
    }
}

impl AsFd for Helper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The existing namespaces that a container joins.
pub struct Joined {
    pub network: Option<File>,
    pub pid: Option<File>,
    pub ipc: Option<File>,
    pub uts: Option<File>,
    pub user: Option<File>,
}

impl Joined {
    pub fn open(namespaces: &Namespaces) -> Result<Self> {
        let open = |path: Option<&Path>| path.map(open_namespace).transpose();
        Ok(Self {
            network: open(namespaces.network.as_deref())?,
            pid: open(namespaces.pid.as_deref())?,
            ipc: open(namespaces.ipc.as_deref())?,
            uts: open(namespaces.uts.as_deref())?,
            user: match &namespaces.user {
                UserNamespace::Existing(path) => other_user_namespace(open_namespace(path)?)?,
                _ => None,
            },
        })
    }

    fn others(&self) -> [(&Option<File>, LinkNameSpaceType, UnshareFlags); 4] {
        [
            (
                &self.network,
                LinkNameSpaceType::Network,
                UnshareFlags::NEWNET,
            ),
            (
                &self.ipc,
                LinkNameSpaceType::InterProcessCommunication,
                UnshareFlags::NEWIPC,
            ),
            (
                &self.uts,
                LinkNameSpaceType::HostNameAndNISDomainName,
                UnshareFlags::NEWUTS,
            ),
            (
                &self.pid,
                LinkNameSpaceType::ProcessID,
                UnshareFlags::NEWPID,
            ),
        ]
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let all = [&self.network, &self.pid, &self.ipc, &self.uts, &self.user];
        all.into_iter().flatten().map(File::as_fd)
    }

    /// Returns the kinds that are left to be made.
    fn enter(&self) -> Result<UnshareFlags> {
        let (mut new, mut denied) = (UnshareFlags::NEWNS, Vec::new());
        let join = |file: &File, kind| move_into_link_name_space(file.as_fd(), Some(kind));
        for (file, kind, flag) in self.others() {
            match file.as_ref().map(|file| (file, join(file, kind))) {
                None => new |= flag,
                // The user namespace may give the right, or take it away: try on both sides.
                Some((file, Err(Errno::PERM))) => denied.push((file, kind)),
                Some((_, joined)) => {
                    joined.context(format_args!("cannot join the {kind:?} namespace"))?
                }
            }
        }
        let user = self.user.iter().map(|file| (file, LinkNameSpaceType::User));
        for (file, kind) in user.chain(denied) {
            join(file, kind).context(format_args!("cannot join the {kind:?} namespace"))?;
        }
        Ok(new)
    }
}

fn open_namespace(path: &Path) -> Result<File> {
    let what = format!("cannot open the namespace {}", path.display());
    // Opening a FIFO would block.
    if rustix::fs::statfs(path).context(&what)?.f_type != libc::NSFS_MAGIC {
        return Err(Error::invalid(
            "linux.namespaces",
            format!("{} is not a namespace", path.display()),
        ));
    }
    File::open(path).context(what)
}

/// Linux does not let a process join the user namespace that it is in.
pub fn other_user_namespace(namespace: File) -> Result<Option<File>> {
    let own = File::open("/proc/self/ns/user").and_then(|own| FileId::of(&own));
    let same = own.and_then(|own| Ok(own == FileId::of(&namespace)?));
    Ok((!same.context("cannot compare user namespaces")?).then_some(namespace))
}

pub struct Launcher<'a> {
    pub helper: Helper,
    pub joined: &'a Joined,
    pub monitor: Option<Monitor<'a>>,
    pub stand_in: StandIn<'a>,
}

impl Launcher<'_> {
    /// The life of a forked process.
    pub fn run(self) -> u8 {
        let mut keep = self.stand_in.descriptors();
        keep.extend(self.monitor.iter().flat_map(Monitor::descriptors));
        keep.extend(self.joined.descriptors().chain([self.helper.as_fd()]));
        // SAFETY: this process uses nothing but `self` from here on.
        let isolated = unsafe { fork::keep_only(&keep, self.stand_in.streams.errors()) };
        let Self {
            helper,
            joined,
            monitor,
            stand_in,
        } = self;
        let launch = || {
            isolated.context("cannot close inherited descriptors")?;
            helper.wait()?;
            if let Some(adjustment) = stand_in.plan.process.oom_score_adj {
                // A user may not lower it. The value that the container sees is the guest's.
                let _ = fs::write("/proc/self/oom_score_adj", adjustment.to_string());
            }
            let new = joined.enter()?;
            if matches!(stand_in.plan.namespaces.user, UserNamespace::New { .. }) {
                unshare(UnshareFlags::NEWUSER)?;
                helper.done()?;
                helper.wait()?;
            }
            if let Some(monitor) = monitor {
                fork_monitor(&helper, monitor)?;
            }
            unshare(new)?;
            helper.fork(|| stand_in.run(&helper))
        };
        launch().map_or_else(|error| helper.fail(&error), |()| 0)
    }
}

/// A process can make only one PID namespace for its children, so this takes another process.
fn fork_monitor(helper: &Helper, monitor: Monitor) -> Result<()> {
    let all = UnshareFlags::NEWPID | UnshareFlags::NEWNS | UnshareFlags::NEWNET;
    let all = all | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
    let between = fork::fork(|| {
        let forked = unshare(all).and_then(|()| helper.fork(|| monitor.run()));
        forked.map_or_else(|error| helper.fail(&error), |()| 0)
    });
    match between.and_then(fork::wait).context("cannot fork")? {
        0 => Ok(()),
        _ => Err(gone()),
    }
}

pub fn unshare(kinds: UnshareFlags) -> Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and these are namespaces.
    unsafe { unshare_unsafe(kinds) }.context("cannot make namespaces")
}

/// Maps the IDs of the launcher's new user namespace.
pub fn map_ids(pid: i32, uids: &[LinuxIdMapping], gids: &[LinuxIdMapping]) -> Result<()> {
    let privileged = rustix::process::geteuid().is_root();
    for (kind, ranges) in [("uid", uids), ("gid", gids)] {
        let line =
            |r: &LinuxIdMapping| format!("{} {} {}\n", r.container_id(), r.host_id(), r.size());
        let text: String = ranges.iter().map(line).collect();
        let what = format!("cannot apply linux.{kind}Mappings");
        if privileged || matches!(ranges, [only] if only.size() == 1) {
            if !privileged && kind == "gid" {
                fs::write(format!("/proc/{pid}/setgroups"), "deny").context(&what)?;
            }
            fs::write(format!("/proc/{pid}/{kind}_map"), text).context(what)?;
            continue;
        }
        let mut tool = Command::new(format!("new{kind}map"));
        let output = tool
            .arg(pid.to_string())
            .args(text.split_whitespace())
            .output();
        let output = output.context(format_args!("{what} with new{kind}map"))?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            return Err(Error::Failed(format!("{what}: {}", message.trim())));
        }
    }
    Ok(())
}
