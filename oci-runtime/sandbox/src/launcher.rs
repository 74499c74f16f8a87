//! The caller's side of the helpers that start monitors and proxies.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use runxc_error::{Context, Error, Result};
use runxc_ipc::caller::Caller;
use runxc_ipc::channel::Channel;
use runxc_ipc::messages::launcher::{Reply, Request};
use runxc_ipc::parcel;
use runxc_monitor::{Client, TIME_LIMIT, VmSpec};
use runxc_spec::UserNamespace;
use runxc_sys::process::Process;
use runxc_sys::{fork, signals};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::helper::{Job, LauncherSpec, Placement};
use crate::namespaces::map_ids;
use crate::proxy::{ExecProxy, Proxy};
use crate::setup::SetupChannel;

/// A launcher process. Dropping this ends it, and waits for it.
pub struct Launcher {
    caller: Caller,
    pid: Pid,
}

impl Launcher {
    /// `label` is for `ps`. `vm` is `None` for a container that joins a pod.
    pub fn spawn(label: &str, vm: Option<VmSpec>, placement: Placement) -> Result<Self> {
        let (ours, channel) = Channel::pair().context("cannot make a socket")?;
        ours.set_time_limit(TIME_LIMIT)
            .context("cannot set a time limit")?;
        let job = Job::Launcher(Box::new(LauncherSpec {
            channel,
            vm,
            placement,
        }));
        Ok(Self {
            pid: job.spawn(label)?,
            caller: Caller::new(ours),
        })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub fn enter_namespaces(&self, user: &UserNamespace) -> Result<()> {
        self.call(&Request::EnterNamespaces, None)?;
        match user {
            UserNamespace::New { uids, gids } => map_ids(self.pid(), uids, gids),
            UserNamespace::Inherited | UserNamespace::Existing(_) => Ok(()),
        }
    }

    /// Also returns the VM's serial number, and the connection that holds it.
    pub(crate) fn start_monitor(&self) -> Result<(Process, u64, Client)> {
        let (ours, theirs) = Channel::pair().context("cannot make a socket")?;
        let (monitor, serial, last_words) = self.start(&Request::StartMonitor, theirs.into())?;
        Ok((monitor, serial, Client::new(ours, last_words)?))
    }

    /// The launcher then ends, so its children pass to the nearest subreaper.
    pub fn start_proxy(self, proxy: Proxy) -> Result<(Process, SetupChannel)> {
        let (setup, peer) = SetupChannel::pair()?;
        let parcel = parcel::pack(&(proxy, peer)).context("cannot pass the proxy its job")?;
        Ok((self.start(&Request::StartProxy, parcel)?.0, setup))
    }

    fn start(&self, request: &Request, fd: OwnedFd) -> Result<(Process, u64, Option<OwnedFd>)> {
        match self.call(request, Some(fd.as_fd()))? {
            (Reply::Started { process, serial }, fd) => Ok((process, serial, fd)),
            _ => Err(Error::Failed("the launcher started nothing".into())),
        }
    }

    pub(crate) fn call(
        &self,
        request: &Request,
        fd: Option<BorrowedFd>,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        match self.caller.call(request, fd) {
            Ok((Reply::Failed(message), _)) => Err(Error::Failed(message)),
            Ok(answered) => Ok(answered),
            Err(error) => {
                let cause = match error.kind() {
                    ErrorKind::WouldBlock => Some("it does not answer".into()),
                    _ => self.cause_of_end(),
                };
                let cause = cause.unwrap_or_else(|| error.to_string());
                Err(Error::Failed(format!("the launcher has failed: {cause}")))
            }
        }
    }

    fn cause_of_end(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = self
            .is_lost()
            .then(|| waitid(WaitId::Pid(self.pid), options))?;
        let signal = signals::Name(status.ok()??.terminating_signal()?);
        Some(format!("it was killed by {signal}"))
    }

    /// Returns false if the launcher has gone.
    pub(crate) fn kill(&self, serial: u64) -> bool {
        self.caller.channel.send(&Request::Kill { serial }).is_ok()
    }

    pub(crate) fn is_lost(&self) -> bool {
        // No VM has that number.
        !self.kill(0)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        // It fails if the launcher has gone, and an end that mattered has failed a call.
        let _ = shutdown(&self.caller, Shutdown::Both);
        let _ = fork::wait(self.pid);
    }
}

/// Starts the proxy of an `exec`, as a child of the calling process.
pub fn spawn_exec_proxy(label: &str, proxy: ExecProxy) -> Result<(Pid, SetupChannel)> {
    let (setup, peer) = SetupChannel::pair()?;
    Ok((Job::Exec(Box::new(proxy), peer).spawn(label)?, setup))
}
