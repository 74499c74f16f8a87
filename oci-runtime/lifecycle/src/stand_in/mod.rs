//! The host process that stands for a container: the PID that the engine sees.
//!
//! Engines enter its namespaces to copy files and read counters, and take its exit status as the
//! container's. So it lives where the container's first process would under runc.

mod network;
mod oom;
mod relay;
mod streams;
mod supervisor;
mod tree;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use runxc_protocol::{self as protocol, Request};
use rustix::thread::CapabilitySet;

pub use network::sync_network;
pub use relay::{KILLED, Relay};
pub use streams::Streams;
pub use supervisor::OOM_NOTICE;
pub use tree::Sources;

use crate::config::Plan;
use crate::error::{Context, Error, Result};
use crate::hooks::{self, Stage};
use crate::launch::Helper;
use crate::monitor::{self, Client, Fate, TIME_LIMIT, jail};
use crate::network::{Options, Watcher};
use crate::sys::channel::Listener;
use crate::sys::{fork, privileges, signals};
use crate::{State, Status, manifest};

pub struct StandIn<'a> {
    pub plan: &'a Plan,
    pub guest: protocol::Container,
    pub state: State,
    pub streams: Streams,
    /// Holds the VM.
    pub monitor: Arc<Client>,
    /// Given to the stand-in that is to copy the network into the VM.
    pub network: Option<Listener>,
    /// To be added to the jail under these names.
    pub common_volumes: Vec<(PathBuf, String)>,
    pub supervisor: Option<UnixStream>,
    /// The container exists already, in the state that is to fill the VM.
    pub is_arriving: bool,
}

struct Created {
    connection: UnixStream,
    signals: signals::Blocked,
    oom: oom::Reporter,
}

impl StandIn<'_> {
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut all = self.streams.descriptors();
        all.push(self.monitor.as_fd());
        all.extend(self.supervisor.iter().map(AsFd::as_fd));
        all.extend(self.network.iter().map(AsFd::as_fd));
        all
    }

    /// The life of a forked process that is in the container's namespaces.
    pub fn run(mut self, helper: &Helper) -> u8 {
        let mut keep = self.descriptors();
        keep.push(helper.as_fd());
        // SAFETY: this process uses nothing but `self` and `helper` from here on.
        let isolated = unsafe { fork::keep_only(&keep, self.streams.errors()) };
        let isolated = isolated.context("cannot close inherited descriptors");
        let Created {
            connection,
            signals,
            mut oom,
        } = match isolated.and_then(|()| self.create(helper)) {
            Ok(created) => created,
            Err(error) => return helper.fail(&error),
        };
        let relay = Relay {
            connection,
            streams: self.streams,
            signals,
        };
        let on_oom = || match &self.supervisor {
            Some(supervisor) => supervisor::tell_of_oom(supervisor),
            None => oom.note(),
        };
        match relay.run(on_oom) {
            Ok(status) => {
                oom.before_exit(status, &self.monitor);
                status
            }
            Err(error) => report_loss(error, &self.monitor),
        }
    }

    fn create(&mut self, helper: &Helper) -> Result<Created> {
        let _ = rustix::thread::set_name(c"runxc:stand-in");
        self.streams.start_session();
        let jail = helper.wait()?.ok_or(Error::NotRunning)?;
        let mut oom = oom::Reporter::new(&self.state);
        let network = self.enter_files(helper, jail)?;

        let signals = signals::block_all();
        let needed = network
            .as_ref()
            .map_or(CapabilitySet::empty(), |_| CapabilitySet::NET_ADMIN);
        privileges::restrict_to(needed).context("cannot drop privileges")?;
        if let Some(supervisor) = &self.supervisor {
            supervisor::die_with(supervisor).context("cannot start a thread")?;
        }
        let watcher = network
            .map(|network| network.start(&self.monitor))
            .transpose()?;
        let guest = std::mem::take(&mut self.guest);
        let connection = if self.is_arriving {
            helper.done()?;
            oom.limit_file = helper.wait()?;
            let connection = self.take_over(guest, watcher.as_deref())?;
            let _ = helper.done();
            connection
        } else {
            let connection = self.request(&Request::Create(Box::new(guest)))?;
            helper.done()?;
            oom.limit_file = helper.wait()?;
            connection
        };
        Ok(Created {
            connection,
            signals,
            oom,
        })
    }

    /// Builds the container's tree, gives it to the VM, and makes it this process's root.
    fn enter_files(&mut self, helper: &Helper, jail: OwnedFd) -> Result<Option<network::Network>> {
        let plan = self.plan;
        // Until it becomes the user namespace's root, this process can reach the caller's files.
        let sources = Sources::open(plan)?;
        let common = self.common_volumes.iter();
        let common = common.map(|(source, name)| Ok((name, tree::open_common(source)?)));
        let mut trees = common.collect::<Result<Vec<_>>>()?;
        privileges::become_root().context("cannot become root of the user namespace")?;
        let tree = sources.assemble(plan, &mut self.guest.mounts)?;
        helper.done()?;

        helper.wait()?;
        // As the hook sees it: it shares this process's PID namespace.
        (self.state.pid, self.state.status) = (std::process::id() as i32, Status::Creating);
        hooks::run(Stage::CreateContainer, &plan.hooks, &self.state)?;
        trees.push((
            &self.guest.id,
            tree.seal(plan, |warning| helper.warn(warning))?,
        ));
        let options = Options {
            allow_spoofing: plan.may_spoof(),
            is_arriving: self.is_arriving,
        };
        let network = self
            .network
            .take()
            .map(|socket| network::Network::open(socket, options));
        let network = network.transpose()?;
        for (name, tree) in trees {
            jail::attach(&jail, name, tree)
                .context("cannot add the container's files to the VM")?;
        }
        tree.enter(plan).map(|()| network)
    }

    /// Starts the filled VM, and gives it this host's network, time and streams.
    fn take_over(
        &self,
        guest: protocol::Container,
        network: Option<&Watcher>,
    ) -> Result<UnixStream> {
        self.monitor.resume()?;
        if let Some(watcher) = network {
            watcher.change(|options| options.is_arriving = false);
            watcher.sync().map_err(Error::flatten)?;
        }
        self.request(&manifest::attachment(guest.id, guest.hostname)?)
    }

    fn request(&self, request: &Request) -> Result<UnixStream> {
        let mut connection = self.monitor.guest(TIME_LIMIT)?;
        let answer = monitor::call(&mut connection, request);
        answer.map_err(|error| self.monitor.explain(error))?;
        Ok(connection)
    }
}

/// Says on the container's stderr why it ended without an exit status, and returns one.
fn report_loss(error: protocol::Error, monitor: &Client) -> u8 {
    let closed = matches!(error, protocol::Error::Closed | protocol::Error::Io(_));
    relay::complain(match closed.then(|| monitor.fate()).flatten() {
        Some(Fate::Killed) => return KILLED,
        Some(fate) => fate.into(),
        None => Error::flatten(error),
    });
    fork::FAILED
}
