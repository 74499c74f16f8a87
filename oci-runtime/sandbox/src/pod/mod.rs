//! Containers that share a network namespace share a sandbox: only one kernel can own their
//! addresses and their localhost.

mod memory;
mod volumes;

use std::fs::{self, File};
use std::io;
use std::path::Path;

use runxc_error::{Context, Error, Result, Status};
use runxc_monitor::{Client, TIME_LIMIT};
use runxc_spec::{Plan, Rights, UserNamespace};
use runxc_sys::{FileId, fork};

use crate::cgroup::Cgroup;
use crate::helper::Job;
use crate::namespaces::{Joined, ProcessNamespaces};
use crate::proxy::sync_network;
use crate::sandbox::{Access, Member, Sandbox};

impl Sandbox {
    /// Checks that the VM suits another container, and holds it. `socket` becomes a link to the
    /// monitor's.
    pub fn join(
        &mut self,
        socket: &Path,
        plan: &Plan,
        joined: &Joined,
        is_arriving: bool,
    ) -> Result<()> {
        let (member, vm) = (self.subject()?, &self.resources);
        if !self.is_shared()
            && !is_arriving
            && !matches!(member.status, Status::Created | Status::Running)
        {
            let (verb, status) = ("join the VM of", member.status);
            return Err(Error::WrongStatus { verb, status });
        }
        plan.options.check_against(&vm.boot)?;
        if !vm.rights.serve(&Rights::of(&plan.guest.process)) {
            let reason = "the VM has only the rights over files of the container that started it";
            return Err(Error::refused(
                "process.user or process.capabilities beyond the pod's",
                reason,
            ));
        }
        if let Some((what, reason)) = vm.size.shortfall(&plan.limits) {
            log::warn!("{what} than its VM has does not help this container: {reason}");
        }
        let own = match &joined.user {
            Some(file) => FileId::of(file),
            None => File::open("/proc/self/ns/user").and_then(|file| FileId::of(&file)),
        };
        let is_new = matches!(plan.namespaces.user, UserNamespace::New { .. });
        if is_new || own.ok() != member.namespace("user") {
            let reason = "the containers of one VM must be in one user namespace";
            return Err(Error::refused(
                "linux.namespaces with another user namespace",
                reason,
            ));
        }
        let Access::Socket(first) = &self.access else {
            return Err(Error::Failed("a clone takes no other container".into()));
        };
        fs::hard_link(first, socket).context("cannot join the pod's VM")?;
        let holder = Client::connect(socket, TIME_LIMIT)?;
        holder.hold()?;
        self.access = Access::Held(holder.into());
        if let Some(score) = plan.guest.process.oom_score_adj {
            self.follow_oom_score(score);
        }
        for member in self.containers.iter().filter(|_| plan.may_spoof()) {
            sync_network(&member.network_socket, true)?;
        }
        Ok(())
    }

    /// The VM starts with the score of the pause container, which is never to be killed. It then
    /// takes that of its best protected workload, which the kubelet derives from the QoS class.
    fn follow_oom_score(&self, score: i32) {
        const PAUSE: i32 = -998;
        let path = format!("/proc/{}/oom_score_adj", self.monitor.pid);
        let now = fs::read_to_string(&path)
            .ok()
            .and_then(|text| text.trim().parse().ok());
        if now.is_some_and(|now: i32| now == PAUSE || score < now) {
            // A user may not lower it.
            let _ = fs::write(path, score.to_string());
        }
    }

    /// Moves the VM to the CPUs that the kubelet has given its containers, with one that is new.
    pub fn follow_cpu_sets(&self, newcomer: Option<&Cgroup>) -> Result<()> {
        let Some(own) = self.cgroup() else {
            return Ok(());
        };
        let members = self.containers.iter().map(|member| &member.cgroup);
        own.follow_cpus(members.filter(|it| !std::ptr::eq(*it, own)).chain(newcomer))
    }

    /// The guest's name for the container whose proxy is in this namespace.
    pub fn owner_of(&self, namespace: FileId, kind: &str) -> Option<String> {
        let mut all = self.containers.iter();
        let owner = all.find(|member| member.namespace(kind) == Some(namespace));
        owner.map(|member| member.name.clone())
    }

    /// Takes the first container, which has stopped, out of the jail. If the monitor is in its
    /// cgroup, it moves to that of the second.
    pub fn remove_container(&self) -> Result<()> {
        let [leaver, heir, ..] = &self.containers[..] else {
            return Err(Error::NotRunning);
        };
        if leaver.cgroup.members().contains(&self.monitor.pid) {
            heir.cgroup.add(self.monitor.pid)?;
        }
        let what = "cannot take the container's files out of the VM";
        let job = Job::RemoveFromJail {
            jail: ProcessNamespaces::open(self.monitor, &["mnt"], what)?,
            name: leaver.name.clone(),
        };
        match fork::wait(job.spawn(&leaver.name)?).context(what)? {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno.into())).context(what),
        }
    }
}

impl Member {
    fn namespace(&self, kind: &str) -> Option<FileId> {
        FileId::of(&self.proxy?.namespace(kind).ok()?).ok()
    }
}
