//! Containers that share a network namespace share a VM: only one kernel can own their addresses
//! and their localhost.

pub mod volumes;

use std::fs::{self, File};

use crate::cgroup::Cgroup;
use crate::config::{Plan, Rights, UserNamespace};
use crate::error::{Context, Error, Result};
use crate::launch::Joined;
use crate::monitor::{Client, TIME_LIMIT};
use crate::stand_in::sync_network;
use crate::store::{FileId, Folder, Vm};
use crate::{Container, Runtime, Status};

/// The live containers of one VM. There is at least one.
pub struct Pod(Vec<Container>);

/// Finds the VM that has the network namespace which a new container joins.
pub fn find(runtime: &Runtime, joined: &Joined) -> Result<Option<Pod>> {
    let Some(network) = &joined.network else {
        return Ok(None);
    };
    let wanted = FileId::of(network).context("cannot identify the network namespace")?;
    if File::open("/proc/1/ns/net")
        .and_then(|host| FileId::of(&host))
        .is_ok_and(|host| host == wanted)
    {
        let reason = "a VM has its own kernel, and cannot share the host's network namespace";
        return Err(Error::refused(
            "linux.namespaces with the network of process 1",
            reason,
        ));
    }
    let mut members = runtime.list()?;
    members.retain(|other| {
        other
            .vm()
            .is_ok_and(|vm| vm.network_id == wanted && vm.monitor.is_alive())
            && other.status() != Status::Stopped
    });
    Ok((!members.is_empty()).then_some(Pod(members)))
}

/// The guest's name for the member whose stand-in is in `namespace`.
pub fn owner_of(pod: Option<&Pod>, namespace: &File, name: &str) -> Result<String> {
    let wanted = FileId::of(namespace).context("cannot identify a namespace")?;
    let mut members = pod.iter().flat_map(|pod| &pod.0);
    let owner = members.find(|member| namespace_of(member, name) == Some(wanted));
    owner.map(Container::guest_name).ok_or_else(|| {
        Error::refused(
            format!("linux.namespaces with this {name} path"),
            "it can be shared only with a runxc container in the same VM, so share the network namespace too",
        )
    })
}

fn namespace_of(member: &Container, name: &str) -> Option<FileId> {
    FileId::of(&member.stand_in().ok()?.namespace(name).ok()?).ok()
}

impl Pod {
    pub fn cgroup_of_monitor(&self) -> Option<&Cgroup> {
        let monitor = self.0[0].vm().ok()?.monitor.pid;
        let mut cgroups = self.0.iter().map(|member| &member.record.cgroup);
        cgroups.find(|cgroup| cgroup.members().contains(&monitor))
    }

    /// Checks that the VM suits a new container, and holds it.
    pub fn join(&self, folder: &Folder, plan: &Plan, joined: &Joined) -> Result<(Client, Vm)> {
        let member = &self.0[0];
        let vm = member.vm()?.clone();
        if let [only] = &self.0[..] {
            only.require("join the VM of", &[Status::Created, Status::Running])?;
        }
        plan.options.check_against(&vm.shape.boot)?;
        if !vm.shape.rights.serve(&Rights::of(&plan.guest.process)) {
            let reason = "the VM has only the rights over files of the container that started it";
            return Err(Error::refused(
                "process.user or process.capabilities beyond the pod's",
                reason,
            ));
        }
        if let Some((what, reason)) = vm.shape.size.shortfall(&plan.limits) {
            log::warn!("{what} than its VM has does not help this container: {reason}");
        }
        let own = match &joined.user {
            Some(file) => FileId::of(file),
            None => File::open("/proc/self/ns/user").and_then(|file| FileId::of(&file)),
        };
        let is_new = matches!(plan.namespaces.user, UserNamespace::New { .. });
        if is_new || own.ok() != namespace_of(member, "user") {
            let reason = "the containers of one VM must be in one user namespace";
            return Err(Error::refused(
                "linux.namespaces with another user namespace",
                reason,
            ));
        }
        let socket = folder.monitor_socket();
        fs::hard_link(member.folder.monitor_socket(), &socket)
            .context("cannot join the pod's VM")?;
        let client = Client::connect(&socket, TIME_LIMIT)?;
        client.hold()?;
        for member in self.0.iter().filter(|_| plan.may_spoof()) {
            sync_network(&member.folder.network_socket(), true)?;
        }
        Ok((client, vm))
    }
}
