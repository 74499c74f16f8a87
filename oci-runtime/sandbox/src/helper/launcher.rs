//! The launcher: a process with one thread, which forks every monitor and each container's proxy.
//!
//! A container's launcher enters the namespaces that those two have in common, and exits once it
//! has forked them. A template's stays, and ends its VMs when its caller has gone.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};

use runxc_error::{Context, Error, Result};
use runxc_ipc::channel::Channel;
use runxc_ipc::messages::launcher::{Reply, Request};
use runxc_ipc::parcel::{self, fd};
use runxc_monitor::jail::Contents;
use runxc_monitor::{LastWords, Monitor, Source, VmSpec};
use runxc_sys::fork;
use runxc_sys::process::Process;
use runxc_vmm::WorkingSet;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::clones::{CloneSpec, Clones};
use crate::namespaces::{Joined, unshare};
use crate::proxy::Proxy;
use crate::setup::{SetupPeer, shortened};

#[derive(Serialize, Deserialize)]
pub struct LauncherSpec {
    #[serde(with = "fd")]
    pub channel: Channel,
    /// `None` for a container that joins a pod.
    pub vm: Option<VmSpec>,
    pub placement: Placement,
}

/// Where the launcher puts what it forks.
#[derive(Serialize, Deserialize)]
pub enum Placement {
    /// In the launcher's own cgroup, and a container's namespaces.
    Container {
        joined: Joined,
        new_user_namespace: bool,
        oom_score_adj: Option<i32>,
    },
    /// Each in a cgroup and on a root of its own.
    Clones(Box<CloneSpec>),
}

struct Server {
    vm: Option<VmSpec>,
    /// Until its namespaces are entered.
    placement: Option<Placement>,
    /// Those that a proxy does not join.
    proxy_namespaces: UnshareFlags,
    clones: Option<Clones>,
    serial: u64,
}

impl LauncherSpec {
    pub fn run(self) -> u8 {
        let mut server = Server {
            vm: self.vm,
            placement: Some(self.placement),
            proxy_namespaces: UnshareFlags::empty(),
            clones: None,
            serial: 0,
        };
        while let Some((request, fd)) = server.next_request(&self.channel) {
            let mut last_words = None;
            let reply = match (request, fd) {
                (Request::Kill { serial }, _) => {
                    server.clones.iter().for_each(|clones| clones.kill(serial));
                    continue;
                }
                (Request::EnterNamespaces, _) => server.enter_namespaces().map(|()| Reply::Done),
                (Request::StartMonitor, Some(holder)) => LastWords::new()
                    .context("cannot make a buffer")
                    .and_then(|new| server.start_monitor(holder.into(), last_words.insert(new))),
                (Request::StartProxy, Some(proxy)) => server.start_proxy(proxy),
                (Request::KeepSnapshot, Some(file)) => server.keep(file).map(|()| Reply::Done),
                (Request::KeepWorkingSet(runs), _) => server
                    .end_all()
                    .map(|vm| vm.working_set = WorkingSet(runs))
                    .map(|()| Reply::Done),
                (Request::KeepReadSet(runs), _) => server
                    .end_all()
                    .map(|vm| vm.read_set = WorkingSet(runs))
                    .map(|()| Reply::Done),
                (Request::Close, _) => {
                    server.clones.take().into_iter().for_each(Clones::close);
                    server.vm = None;
                    Ok(Reply::Done)
                }
                (_, None) => Err(Error::Failed("a descriptor did not arrive".into())),
            };
            let reply = reply.unwrap_or_else(|error| Reply::Failed(shortened(&error)));
            // If the caller has gone, there is no next request.
            let _ = self
                .channel
                .send_with(&reply, last_words.as_ref().map(AsFd::as_fd));
        }
        server.clones.into_iter().for_each(Clones::close);
        0
    }
}

impl Server {
    /// `None` once the caller has gone.
    fn next_request(&mut self, channel: &Channel) -> Option<(Request, Option<OwnedFd>)> {
        if let Some(clones) = &mut self.clones {
            clones.wait_until_readable(channel).ok()?;
        }
        channel.receive_with().ok()
    }

    fn enter_namespaces(&mut self) -> Result<()> {
        match self.placement.take().ok_or(Error::NotRunning)? {
            Placement::Container {
                joined,
                new_user_namespace,
                oom_score_adj,
            } => {
                if let Some(adjustment) = oom_score_adj {
                    // A user may not lower it. The value that the container sees is the guest's.
                    let _ = fs::write("/proc/self/oom_score_adj", adjustment.to_string());
                }
                self.proxy_namespaces = joined.enter()?;
                if new_user_namespace {
                    unshare(UnshareFlags::NEWUSER)?;
                }
                Ok(())
            }
            Placement::Clones(spec) => {
                let vm = self.vm.as_ref().ok_or(Error::NotRunning)?;
                let clones = Clones::new(*spec, &vm.resources)?;
                self.clones.insert(clones).isolate()
            }
        }
    }

    /// The one place where a VM's process is made.
    fn start_monitor(&mut self, first_holder: Channel, last_words: &LastWords) -> Result<Reply> {
        let Some(vm) = &self.vm else {
            return Err(Error::Failed("there is no VM to start".into()));
        };
        let is_clone = matches!(vm.source, Source::Template(_));
        // A second boot would write to the layer of the first.
        if !is_clone && self.serial > 0 {
            return Err(Error::Failed("there is no template".into()));
        }
        let mut place = self.clones.as_mut().map(Clones::next_place).transpose()?;
        self.serial = place.as_ref().map_or(self.serial + 1, |it| it.serial);
        let mut namespaces = UnshareFlags::NEWPID;
        // A template's monitors get their mounts with their place, and share the launcher's other
        // namespaces, which are empty.
        if self.clones.is_none() {
            namespaces |= UnshareFlags::NEWNS
                | UnshareFlags::NEWNET
                | UnshareFlags::NEWIPC
                | UnshareFlags::NEWUTS;
        }
        let entrance = place.as_mut().and_then(|it| it.entrance.take());
        let forked = fork::fork_into(entrance, namespaces, || {
            let mut settle = || {
                let spec = self.vm.take().ok_or(Error::NotRunning)?;
                let clone = self.clones.as_ref().zip(place.take());
                let jail = clone.map_or(Ok(Contents::Nothing), |(it, place)| it.enter(place))?;
                unshare(UnshareFlags::NEWCGROUP).map(|()| (spec, jail))
            };
            match settle() {
                Ok((spec, jail)) => Monitor {
                    spec,
                    first_holder,
                    last_words,
                    jail,
                }
                .run(),
                Err(error) => Monitor::fail(&first_holder, &error),
            }
        });
        if let Some((clones, place)) = self.clones.as_mut().zip(place) {
            match forked {
                Ok(pid) => clones.watch(place.serial, pid, place.cgroup)?,
                Err(_) => place.cgroup.remove()?,
            }
        }
        self.started(forked.context("cannot make the monitor's process and namespaces")?)
    }

    fn start_proxy(&mut self, proxy: OwnedFd) -> Result<Reply> {
        let unpacked = parcel::unpack(proxy).context("the proxy's job did not arrive");
        let (proxy, setup): (Proxy, SetupPeer) = unpacked?;
        let forked = fork::fork(self.proxy_namespaces, || proxy.run(&setup));
        self.started(forked.context("cannot make the proxy's process and namespaces")?)
    }

    fn started(&self, child: Pid) -> Result<Reply> {
        Ok(Reply::Started {
            process: Process::find(child.as_raw_pid()).context("cannot find a new process")?,
            serial: self.serial,
        })
    }

    fn keep(&mut self, file: OwnedFd) -> Result<()> {
        self.end_all()?.clone_from_now_on(file.into())?;
        self.clones.iter_mut().for_each(Clones::keep_template);
        Ok(())
    }

    /// Returns what the next VM is made from.
    fn end_all(&mut self) -> Result<&mut VmSpec> {
        let (clones, vm) = self
            .clones
            .as_mut()
            .zip(self.vm.as_mut())
            .ok_or(Error::NotRunning)?;
        clones.end_all();
        Ok(vm)
    }
}
