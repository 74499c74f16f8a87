//! `create`, `run` and `restore`.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use runxc_lifecycle::{
    ContainerBuilder, Foreground, Launch, Options, ProxyIo, Runtime, fork_helper,
};

use super::service;
use crate::global::Global;
use crate::logging;

/// The options that `create`, `run` and `exec` share.
#[derive(Args)]
pub struct Connection {
    /// Unix socket that receives the master of the process's terminal
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,
    /// File that receives the process ID of the proxy
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// Pass this many descriptors after stderr to the process
    #[arg(long, value_name = "N", default_value = "0")]
    preserve_fds: u32,
}

impl Connection {
    pub fn launch(&self, detached: bool) -> Launch {
        Launch {
            detached,
            console_socket: self.console_socket.clone(),
            preserve_fds: self.preserve_fds,
            pid_file: self.pid_file.clone(),
        }
    }
}

#[derive(Args)]
pub struct Create {
    /// Directory that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    pub bundle: PathBuf,
    #[command(flatten)]
    connection: Connection,
    /// Refused: the jail needs pivot_root
    #[arg(long, hide = true)]
    no_pivot: bool,
    /// Accepted for runc's sake: the guest cannot reach the host's keys
    #[arg(long, hide = true)]
    no_new_keyring: bool,
    pub id: String,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    create: Create,
    /// Return once the container has started
    #[arg(short, long)]
    detach: bool,
    /// Do not delete the container when it exits
    #[arg(long)]
    keep: bool,
    /// Accepted for runc's sake
    #[arg(long, hide = true)]
    no_subreaper: bool,
}

/// The other containers of a pod that is restored or received.
#[derive(Args)]
pub struct Members {
    /// Another container of the pod: the ID that it had, and its bundle here
    #[arg(long, value_name = "ID=DIR", value_parser = |text: &str| text.split_once('=').map(|(id, dir)| (id.to_owned(), PathBuf::from(dir))).ok_or("it has no `=`"))]
    member: Vec<(String, PathBuf)>,
}

impl Members {
    pub fn add_to<'a>(
        &'a self,
        first: ContainerBuilder<'a>,
        (runtime, global): (&'a Runtime, &Global),
        io: impl Fn() -> Result<ProxyIo>,
    ) -> Result<ContainerBuilder<'a>> {
        self.member.iter().try_fold(first, |first, (id, bundle)| {
            let launch = Launch {
                detached: true,
                ..Launch::default()
            };
            let options = Options {
                launch,
                cgroups: global.cgroup_manager(),
                ..Options::default()
            };
            Ok(first.member(runtime.builder(id, bundle).options(options).io(io()?)))
        })
    }
}

impl Create {
    pub fn run(&self, runtime: &Runtime, global: &Global) -> Result<()> {
        let builder = self.builder(runtime, global, true)?;
        match &global.arrival {
            Some(arrival) => builder.create_for(arrival)?,
            None => builder.create()?,
        };
        Ok(())
    }

    pub fn builder<'a>(
        &'a self,
        runtime: &'a Runtime,
        global: &Global,
        detached: bool,
    ) -> Result<ContainerBuilder<'a>> {
        ensure!(
            !self.no_pivot,
            "--no-pivot is not supported: it would leave the host's files in the VM's jail"
        );
        let (sockets, variables) = service::activation()?;
        let mut launch = self.connection.launch(detached);
        launch.preserve_fds = launch.preserve_fds.saturating_add(sockets);
        fork_helper()?;
        let stderr = global
            .debug
            .then(|| std::io::stderr().as_fd().try_clone_to_owned());
        let options = Options {
            launch,
            cgroups: global.cgroup_manager(),
            kernel_log: stderr.transpose()?.map(File::from),
            ..Options::default()
        };
        Ok(runtime
            .builder(&self.id, &self.bundle)
            .options(options)
            .env(variables)
            .notifying(service::manager().is_some())
            .io(logging::proxy_io()?))
    }
}

impl Run {
    /// With `snapshot`, the container starts from that directory.
    pub fn run(self, global: &Global, snapshot: Option<(&Path, &Members)>) -> Result<u8> {
        let foreground = (!self.detach).then(Foreground::begin).transpose()?;
        let (runtime, create) = (global.runtime(), &self.create);
        let builder = create.builder(&runtime, global, self.detach)?;
        let mut container = match snapshot {
            Some((dir, members)) => members
                .add_to(builder, (&runtime, global), logging::proxy_io)?
                .restore(dir)?,
            None => builder.create()?,
        };
        let pid = container.proxy_pid();
        let mut attend = || -> Result<u8> {
            let terminal =
                container.process()?.terminal && create.connection.console_socket.is_none();
            if snapshot.is_none() {
                service::start(&mut container, self.detach)?;
            }
            let wait = |foreground: &Foreground| foreground.wait(pid, terminal);
            Ok(foreground.as_ref().map_or(Ok(0), wait)?)
        };
        let status = attend();
        if status.is_err() || !(self.detach || self.keep) {
            container.delete()?;
        }
        status
    }
}
