//! The host process that stands for a container: the PID that the engine sees.
//!
//! Engines enter its namespaces to copy files and read counters, and take its exit status as the
//! container's. So it lives where the container's first process would under runc.

mod exec;
mod io;
mod network;
mod oom;
mod pressure;
mod relay;
mod sockets;
mod streams;
mod supervisor;
mod take_over;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use oci_spec::runtime::Hooks;
use runxc_error::{Context, Error, Result, Status};
use runxc_ipc::channel::Listener;
use runxc_ipc::messages::setup::{Reply, Request as Setup};
use runxc_ipc::parcel::optional_fd;
use runxc_monitor::{self as monitor, Client, Hold, TIME_LIMIT, VmExit, clock, jail};
use runxc_network::Options;
use runxc_protocol::{self as protocol, Request};
use runxc_spec::hooks::Stage;
use runxc_spec::{Rights, Rootfs, State};
use runxc_sys::report::complain;
use runxc_sys::{fork, privileges, signals};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

pub use self::exec::ExecProxy;
pub use self::io::{Launch, ProxyIo};
pub use self::network::sync_network;
use self::relay::{KILLED, Relay};
pub use self::streams::Streams;
pub use self::supervisor::OOM_NOTICE;
pub use self::take_over::{Origin, attachment};
use crate::cgroup::OomKills;
use crate::hooks;
use crate::rootfs::Sources;
use crate::setup::SetupPeer;
use crate::volumes::{CommonVolume, Mapped};

/// All that a container's proxy is given.
#[derive(Serialize, Deserialize)]
pub struct Proxy {
    pub container: ContainerSetup,
    pub streams: Streams,
    pub hold: Hold,
}

#[derive(Serialize, Deserialize)]
pub struct ContainerSetup {
    pub rootfs: Rootfs,
    pub hooks: Hooks,
    pub guest: protocol::Container,
    pub state: State,
    /// Given to the proxy that is to copy the network into the VM.
    #[serde(with = "optional_fd")]
    pub network: Option<Listener>,
    pub allow_spoofing: bool,
    /// To be added to the jail.
    pub common_volumes: Vec<CommonVolume>,
    pub mapped_volumes: Mapped,
    #[serde(with = "optional_fd")]
    pub supervisor: Option<UnixStream>,
    /// The container exists already, in the state that is to fill the VM.
    pub origin: Option<Origin>,
    /// The container's memory cgroup, if its VM is to give memory back when the host is short.
    pub elastic_in: Option<PathBuf>,
}

struct Created {
    connection: UnixStream,
    signals: signals::Blocked,
    oom: oom::Reporter,
    host_oom_kills: Option<OomKills>,
}

impl Proxy {
    /// The life of a forked process that is in the container's namespaces.
    pub(crate) fn run(self, setup: &SetupPeer) -> u8 {
        let Self {
            mut container,
            mut streams,
            hold,
        } = self;
        let monitor = Arc::new(Client::from(hold));
        let mut keep: Vec<_> = monitor.descriptors().chain([setup.as_fd()]).collect();
        keep.extend(container.common_volumes.iter().map(|it| it.tree.as_fd()));
        keep.extend(container.mapped_volumes.descriptors());
        keep.extend(container.supervisor.iter().map(AsFd::as_fd));
        keep.extend(container.network.iter().map(AsFd::as_fd));
        // SAFETY: this process uses nothing but `self` and `setup` from here on.
        let adopted = unsafe { streams.adopt("the container's proxy", c"runxc:stand-in", &keep) };
        let Created {
            connection,
            signals,
            mut oom,
            host_oom_kills,
        } = match adopted.and_then(|()| {
            container.create(setup, &monitor, std::mem::take(&mut streams.listeners))
        }) {
            Ok(created) => created,
            Err(error) => return setup.fail(&error),
        };
        let relay = Relay {
            connection,
            streams,
            signals,
        };
        let on_oom = || match &container.supervisor {
            Some(supervisor) => supervisor::tell_of_oom(supervisor),
            None => oom.note(),
        };
        match relay.run(on_oom) {
            Ok(status) => {
                // A monitor that has just died has nothing to send or tell.
                let _ = monitor.flush_frames();
                monitor
                    .lost_changes()
                    .into_iter()
                    .flatten()
                    .for_each(complain);
                oom.before_exit(status, &monitor);
                status
            }
            Err(error) => report_loss(error, &monitor, host_oom_kills),
        }
    }
}

impl ContainerSetup {
    fn create(
        &mut self,
        setup: &SetupPeer,
        monitor: &Arc<Client>,
        listeners: Vec<sockets::Inherited>,
    ) -> Result<Created> {
        let jail = setup
            .wait_for(Setup::MountRootfs)?
            .ok_or(Error::NotRunning)?;
        let mut oom = oom::Reporter::new(&self.state);
        let sockets = sockets::Sockets::open(&self.rootfs)?;
        let pressure = self
            .elastic_in
            .as_deref()
            .and_then(|dir| pressure::Pressure::open(dir).ok());
        let (network, oom_counters) = self.enter_files(setup, jail)?;
        let host_oom_kills = oom_counters.map(OomKills::new);
        setup.step("files given to the VM");

        let signals = signals::block_all();
        let rights = || Rights::of(&self.guest.process);
        let own = sockets::Guest::new(monitor, &self.guest.id);
        let sockets = sockets.map(|sockets| sockets.prepare(&own, rights()));
        let sockets = sockets.transpose()?;
        let needed = network
            .as_ref()
            .map_or(CapabilitySet::empty(), |_| CapabilitySet::NET_ADMIN);
        privileges::restrict_to(needed).context("cannot drop privileges")?;
        if let Some(supervisor) = &self.supervisor {
            let container = (
                monitor.clone(),
                self.guest.id.clone(),
                self.state.id.clone(),
            );
            supervisor::die_with(supervisor, container).context("cannot start a thread")?;
        }
        let watcher = network.map(|network| network.start(monitor)).transpose()?;
        setup.step("network copied");
        pressure
            .map_or(Ok(()), |it| it.follow(monitor.clone()))
            .context("cannot start a thread")?;
        let followed = monitor.clone();
        clock::follow(move || vec![followed.clone()])?;
        let guest = std::mem::take(&mut self.guest);
        let connection = if let Some(origin) = self.origin {
            setup.done()?;
            oom.limit_file = setup.wait_for(Setup::Detach)?;
            let take_over = take_over::TakeOver {
                origin,
                monitor,
                network: watcher.as_deref(),
                setup,
            };
            let connection = take_over.run(&guest.id, guest.hostname)?;
            sockets.into_iter().for_each(sockets::Prepared::start);
            setup.tell(&Reply::Done);
            connection
        } else {
            listeners.iter().try_for_each(|it| it.announce(&own))?;
            let mut connection = monitor.guest(TIME_LIMIT)?;
            let answer = monitor::call(&mut connection, &Request::Create(Box::new(guest)));
            answer.map_err(|error| monitor.explain(error))?;
            sockets.into_iter().for_each(sockets::Prepared::start);
            setup.done()?;
            oom.limit_file = setup.wait_for(Setup::Detach)?;
            connection
        };
        listeners.into_iter().try_for_each(|it| it.serve(&own))?;
        Ok(Created {
            connection,
            signals,
            oom,
            host_oom_kills,
        })
    }

    /// Builds the container's tree, gives it to the VM, and makes it this process's root. Also returns
    /// the OOM counters of the monitor's cgroup.
    fn enter_files(
        &mut self,
        setup: &SetupPeer,
        jail: OwnedFd,
    ) -> Result<(Option<network::Network>, Option<OwnedFd>)> {
        // Until it becomes the user namespace's root, this process can reach the caller's files.
        let sources = Sources::open(&self.rootfs, &mut self.mapped_volumes)?;
        let mut trees: Vec<_> = self
            .common_volumes
            .drain(..)
            .map(|it| (it.name, it.tree))
            .collect();
        privileges::become_root().context("cannot become root of the user namespace")?;
        let tree = sources.assemble(&self.rootfs, &mut self.guest)?;
        setup.done()?;

        let oom_counters = setup.wait_for(Setup::JoinSandbox)?;
        // As the hook sees it: it shares this process's PID namespace.
        (self.state.pid, self.state.status) = (std::process::id() as i32, Status::Creating);
        hooks::run(Stage::CreateContainer, &self.hooks, &self.state)?;
        trees.push((
            self.guest.id.clone(),
            tree.seal(&self.guest, |warning| setup.warn(warning))?,
        ));
        let options = Options {
            allow_spoofing: self.allow_spoofing,
            is_arriving: self.origin.is_some(),
        };
        let network = self
            .network
            .take()
            .map(|socket| network::Network::open(socket, options));
        let network = network.transpose()?;
        for (name, tree) in trees {
            jail::attach(&jail, &name, tree)
                .context("cannot add the container's files to the VM")?;
        }
        tree.enter(&self.guest).map(|()| (network, oom_counters))
    }
}

/// Says why the container ended without an exit status, and returns one.
fn report_loss(error: protocol::Error, monitor: &Client, host_oom_kills: Option<OomKills>) -> u8 {
    let closed = matches!(error, protocol::Error::Closed | protocol::Error::Io(_));
    let exit = closed.then(|| monitor.exit()).flatten();
    match exit {
        Some(VmExit::Retired) => {}
        Some(VmExit::Killed) if host_oom_kills.is_some_and(|kills| kills.any()) => {
            complain("the VM's monitor was killed by the host's OOM killer");
        }
        Some(exit) => complain(Error::from(exit)),
        None => complain(Error::flatten(error)),
    }
    match exit {
        Some(VmExit::Killed | VmExit::Crashed(_) | VmExit::Retired) => KILLED,
        Some(VmExit::Explained(_)) | None => fork::FAILED,
    }
}
