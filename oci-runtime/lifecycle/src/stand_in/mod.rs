//! The host process that stands for a container: the PID that the engine sees.
//!
//! Engines enter its namespaces to copy files and read counters, and take its exit status as the
//! container's. So it lives where the container's first process would under runc.

mod arrival;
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

pub use arrival::Origin;
pub use network::sync_network;
pub use relay::{KILLED, Relay};
pub use streams::Streams;
pub use supervisor::OOM_NOTICE;
pub use tree::Sources;

use crate::cgroup::OomKills;
use crate::config::Plan;
use crate::error::{Context, Error, Result};
use crate::hooks::{self, Stage};
use crate::launch::Helper;
use crate::monitor::{self, Client, Fate, TIME_LIMIT, jail};
use crate::network::Options;
use crate::report::{self, Role, complain};
use crate::sys::channel::Listener;
use crate::sys::{fork, privileges, signals};
use crate::{State, Status, clock};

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
    pub origin: Option<Origin>,
}

struct Created {
    connection: UnixStream,
    signals: signals::Blocked,
    oom: oom::Reporter,
    host_oom_kills: Option<OomKills>,
}

impl StandIn<'_> {
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut all = self.streams.descriptors();
        all.extend(self.monitor.descriptors().chain(report::log_descriptor()));
        all.extend(self.supervisor.iter().map(AsFd::as_fd));
        all.extend(self.network.iter().map(AsFd::as_fd));
        all
    }

    /// The life of a forked process that is in the container's namespaces.
    pub fn run(mut self, helper: &Helper) -> u8 {
        report::crashes_of("the container's stand-in", Role::StandIn);
        let mut keep = self.descriptors();
        keep.push(helper.as_fd());
        // SAFETY: this process uses nothing but `self` and `helper` from here on.
        let isolated = unsafe { fork::keep_only(&keep, self.streams.errors()) };
        let isolated = isolated.context("cannot close inherited descriptors");
        let Created {
            connection,
            signals,
            mut oom,
            host_oom_kills,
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
            Err(error) => report_loss(error, &self.monitor, host_oom_kills),
        }
    }

    fn create(&mut self, helper: &Helper) -> Result<Created> {
        self.streams.start_session(c"runxc:stand-in");
        let jail = helper.wait()?.ok_or(Error::NotRunning)?;
        let mut oom = oom::Reporter::new(&self.state);
        let (network, oom_counters) = self.enter_files(helper, jail)?;
        let host_oom_kills = oom_counters.map(OomKills::new);
        helper.step("files given to the VM");

        let signals = signals::block_all();
        let needed = network
            .as_ref()
            .map_or(CapabilitySet::empty(), |_| CapabilitySet::NET_ADMIN);
        privileges::restrict_to(needed).context("cannot drop privileges")?;
        if let Some(supervisor) = &self.supervisor {
            let container = (
                self.monitor.clone(),
                self.guest.id.clone(),
                self.state.id.clone(),
            );
            supervisor::die_with(supervisor, container).context("cannot start a thread")?;
        }
        let watcher = network
            .map(|network| network.start(&self.monitor))
            .transpose()?;
        helper.step("network copied");
        let monitor = self.monitor.clone();
        clock::follow(move || vec![monitor.clone()])?;
        let guest = std::mem::take(&mut self.guest);
        let connection = if let Some(origin) = self.origin {
            helper.done()?;
            oom.limit_file = helper.wait()?;
            let take_over = arrival::TakeOver {
                origin,
                monitor: &self.monitor,
                network: watcher.as_deref(),
                helper,
            };
            let connection = take_over.run(&guest.id, guest.hostname)?;
            helper.done_for_good();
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
            host_oom_kills,
        })
    }

    /// Builds the container's tree, gives it to the VM, and makes it this process's root. Also returns
    /// the OOM counters of the monitor's cgroup.
    fn enter_files(
        &mut self,
        helper: &Helper,
        jail: OwnedFd,
    ) -> Result<(Option<network::Network>, Option<OwnedFd>)> {
        let plan = self.plan;
        // Until it becomes the user namespace's root, this process can reach the caller's files.
        let sources = Sources::open(plan)?;
        let common = self.common_volumes.iter();
        let common = common.map(|(source, name)| Ok((name, tree::open_common(source)?)));
        let mut trees = common.collect::<Result<Vec<_>>>()?;
        privileges::become_root().context("cannot become root of the user namespace")?;
        let tree = sources.assemble(plan, &mut self.guest.mounts)?;
        helper.done()?;

        let oom_counters = helper.wait()?;
        // As the hook sees it: it shares this process's PID namespace.
        (self.state.pid, self.state.status) = (std::process::id() as i32, Status::Creating);
        hooks::run(Stage::CreateContainer, &plan.hooks, &self.state)?;
        trees.push((
            &self.guest.id,
            tree.seal(plan, |warning| helper.warn(warning))?,
        ));
        let options = Options {
            allow_spoofing: plan.may_spoof(),
            is_arriving: self.origin.is_some(),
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
        tree.enter(plan).map(|()| (network, oom_counters))
    }

    fn request(&self, request: &Request) -> Result<UnixStream> {
        let mut connection = self.monitor.guest(TIME_LIMIT)?;
        let answer = monitor::call(&mut connection, request);
        answer.map_err(|error| self.monitor.explain(error))?;
        Ok(connection)
    }
}

/// Says why the container ended without an exit status, and returns one.
fn report_loss(error: protocol::Error, monitor: &Client, host_oom_kills: Option<OomKills>) -> u8 {
    let closed = matches!(error, protocol::Error::Closed | protocol::Error::Io(_));
    let fate = closed.then(|| monitor.fate()).flatten();
    match fate {
        Some(Fate::Retired) => {}
        Some(Fate::Killed) if host_oom_kills.is_some_and(|kills| kills.any()) => {
            complain("the VM's monitor was killed by the host's OOM killer");
        }
        Some(fate) => complain(Error::from(fate)),
        None => complain(Error::flatten(error)),
    }
    match fate {
        Some(Fate::Killed | Fate::Crashed(_) | Fate::Retired) => KILLED,
        Some(Fate::Explained(_)) | None => fork::FAILED,
    }
}
