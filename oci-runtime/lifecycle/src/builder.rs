//! What a caller can say of a container that it creates, restores or receives.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::Path;

use runxc_sandbox::{CgroupManager, Launch, ProxyIo};

use crate::container::Runtime;

/// What a new container takes from its caller.
#[derive(Debug, Default)]
pub struct Options {
    pub launch: Launch,
    pub cgroups: CgroupManager,
    /// A new VM boots cold, and its kernel writes a verbose log here.
    pub kernel_log: Option<File>,
    /// It is the first container of a Kubernetes pod, whose annotations give the VM's size.
    pub is_sandbox: bool,
    /// The container is killed when the other end closes. That end reads a line with
    /// [`OOM_NOTICE`](crate::OOM_NOTICE) for each OOM kill.
    pub supervisor: Option<UnixStream>,
}

/// End it with [`create`](Self::create), [`restore`](Self::restore) or [`receive`](Self::receive).
#[must_use]
pub struct ContainerBuilder<'a> {
    pub(crate) runtime: &'a Runtime,
    pub(crate) id: &'a str,
    pub(crate) bundle: &'a Path,
    pub(crate) options: Options,
    pub(crate) io: ProxyIo,
    pub(crate) members: Vec<ContainerBuilder<'a>>,
    pub(crate) env: Vec<String>,
    pub(crate) is_notifying: bool,
}

impl Runtime {
    pub fn builder<'a>(&'a self, id: &'a str, bundle: &'a Path) -> ContainerBuilder<'a> {
        ContainerBuilder {
            runtime: self,
            id,
            bundle,
            options: Options::default(),
            io: ProxyIo::default(),
            members: Vec::new(),
            env: Vec::new(),
            is_notifying: false,
        }
    }
}

impl ContainerBuilder<'_> {
    /// Another container of the pod that is restored or received, under the ID that it had.
    pub fn member(mut self, member: Self) -> Self {
        self.members.push(member);
        self
    }

    /// Each `NAME=value` is added to the command's environment.
    pub fn env(self, env: Vec<String>) -> Self {
        Self { env, ..self }
    }

    /// Gives it a `NOTIFY_SOCKET`, for a [`Notifier`](crate::Notifier) to listen on.
    pub fn notifying(self, is_notifying: bool) -> Self {
        Self {
            is_notifying,
            ..self
        }
    }

    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub fn io(self, io: ProxyIo) -> Self {
        Self { io, ..self }
    }
}
