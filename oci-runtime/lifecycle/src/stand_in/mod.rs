//! The host process that stands for a container: the PID that the engine sees.
//!
//! Engines enter its namespaces to copy files and read counters, and take its exit status as the
//! container's. So it lives where the container's first process would under runc.

mod network;
mod oom;
mod relay;
mod streams;
mod tree;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use runxc_protocol::{self as protocol, Request};
use rustix::thread::CapabilitySet;

pub use network::sync_network;
pub use relay::{KILLED, Relay};
pub use streams::Streams;

use crate::config::Plan;
use crate::error::{Context, Error, Result};
use crate::hooks::{self, Stage};
use crate::launch::Helper;
use crate::monitor::{self, Client, Fate, TIME_LIMIT, jail};
use crate::sys::channel::Listener;
use crate::sys::{fork, privileges, signals};
use crate::{State, Status};

pub struct StandIn<'a> {
    pub plan: &'a Plan,
    pub guest: protocol::Container,
    pub state: State,
    pub streams: Streams,
    /// Holds the VM.
    pub monitor: Client,
    /// Given to the stand-in that is to copy the network into the VM.
    pub network: Option<Listener>,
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
        all.extend(self.network.iter().map(AsFd::as_fd));
        all
    }

    /// The life of a forked process that is in the container's namespaces.
    pub fn run(self, helper: &Helper) -> u8 {
        let mut keep = self.descriptors();
        keep.push(helper.as_fd());
        // SAFETY: this process uses nothing but `self` and `helper` from here on.
        let isolated = unsafe { fork::keep_only(&keep, self.streams.errors()) };
        let Self {
            plan,
            guest,
            state,
            streams,
            monitor,
            network,
        } = self;
        let monitor = Arc::new(monitor);
        let created = isolated
            .context("cannot close inherited descriptors")
            .and_then(|()| {
                let _ = rustix::thread::set_name(c"runxc:stand-in");
                streams.start_session();
                create(helper, plan, guest, state, &monitor, network)
            });
        let Created {
            connection,
            signals,
            mut oom,
        } = match created {
            Ok(created) => created,
            Err(error) => return helper.fail(&error),
        };
        match (Relay {
            connection,
            streams,
            signals,
        })
        .run(|| oom.note())
        {
            Ok(status) => {
                oom.before_exit(status, &monitor);
                status
            }
            Err(error) => report_loss(error, &monitor),
        }
    }
}

fn create(
    helper: &Helper,
    plan: &Plan,
    mut guest: protocol::Container,
    mut state: State,
    monitor: &Arc<Client>,
    network: Option<Listener>,
) -> Result<Created> {
    let jail = helper.wait()?.ok_or(Error::NotRunning)?;
    // Until it becomes the user namespace's root, this process can reach the caller's files.
    let sources = tree::Sources::open(plan)?;
    let mut oom = oom::Reporter::new(&state);
    privileges::become_root().context("cannot become root of the user namespace")?;
    let tree = sources.assemble(plan, &mut guest.mounts)?;
    helper.done()?;

    helper.wait()?;
    // As the hook sees it: it shares this process's PID namespace.
    (state.pid, state.status) = (std::process::id() as i32, Status::Creating);
    hooks::run(Stage::CreateContainer, &plan.hooks, &state)?;
    let shared = tree.seal(plan, |warning| helper.warn(warning))?;
    let network = network
        .map(|socket| network::Network::open(socket, &guest))
        .transpose()?;
    jail::attach(jail, &guest.id, shared).context("cannot add the container's files to the VM")?;
    tree.enter(plan)?;

    let signals = signals::block_all();
    let needed = network
        .as_ref()
        .map_or(CapabilitySet::empty(), |_| CapabilitySet::NET_ADMIN);
    privileges::restrict_to(needed).context("cannot drop privileges")?;
    let explain = |error| match error {
        Error::NotRunning => monitor.fate().map_or(error, Error::from),
        other => Error::Failed(format!("unable to start container process: {other}")),
    };
    if let Some(network) = network {
        network.start(monitor)?;
    }
    let mut connection = monitor.guest(TIME_LIMIT)?;
    monitor::call(&mut connection, &Request::Create(Box::new(guest))).map_err(explain)?;
    helper.done()?;

    oom.limit_file = helper.wait()?;
    Ok(Created {
        connection,
        signals,
        oom,
    })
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
