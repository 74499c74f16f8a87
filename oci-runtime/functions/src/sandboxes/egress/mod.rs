//! A sandbox's way out. Its VM has no network device: the host makes each connection for it.

mod policy;
mod server_name;
mod tunnel;

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use runxc_netlink::{Socket, route};
use runxc_protocol::agent::Call;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};
use tokio::time::timeout;

use self::policy::Policy;
pub use self::policy::{Learned, Rules};
use super::agent;
use super::vm::Vm;
use crate::config::Egress;
use crate::http::ApiResult;
use crate::support::lock;

/// Connections, UDP peers and look-ups.
const MAX_FLOWS: usize = 256;
/// The same for all sandboxes, which must not use up the host's ports.
static ALL_FLOWS: Semaphore = Semaphore::const_new(16384);
const GUEST_LIMIT: Duration = Duration::from_secs(120);

pub struct Gate {
    policy: watch::Sender<Policy>,
    learned: Mutex<Learned>,
    flows: Arc<Semaphore>,
    last_flow: Mutex<Instant>,
}

/// One of a sandbox's flows, which keeps it awake.
struct Pass {
    gate: Arc<Gate>,
    _permits: (OwnedSemaphorePermit, SemaphorePermit<'static>),
}

impl Gate {
    pub fn new(ceiling: Option<Egress>, rules: Rules, learned: Learned) -> Arc<Self> {
        Arc::new(Self {
            policy: watch::Sender::new(Policy { ceiling, rules }),
            learned: Mutex::new(learned),
            flows: Arc::new(Semaphore::new(MAX_FLOWS)),
            last_flow: Mutex::new(Instant::now()),
        })
    }

    pub fn set_rules(&self, rules: Rules) {
        self.policy.send_modify(|policy| policy.rules = rules);
    }

    pub fn set_ceiling(&self, ceiling: Option<Egress>) {
        self.policy.send_modify(|policy| policy.ceiling = ceiling);
    }

    pub fn learned(&self) -> Learned {
        lock(&self.learned).clone()
    }

    pub fn idle_time(&self) -> Duration {
        match self.flows.available_permits() {
            MAX_FLOWS => lock(&self.last_flow).elapsed(),
            _ => Duration::ZERO,
        }
    }

    /// Starts to serve a VM, if it may go anywhere. It blocks.
    pub fn open(self: &Arc<Self>, vm: &Arc<Vm>) -> ApiResult<()> {
        if self.policy.borrow().is_off() || vm.has_tunnel.load(Relaxed) {
            return Ok(());
        }
        let open =
            async { timeout(GUEST_LIMIT, agent::perform(&vm.guest, &Call::OpenTunnel)).await };
        let connection = Handle::current()
            .block_on(open)
            .map_err(|_| agent::unexpected())??;
        vm.has_tunnel.store(true, Relaxed);
        let serve = tunnel::serve(self.clone(), vm.guest.clone(), connection);
        tokio::spawn(vm.ended.clone().run_until_cancelled_owned(serve));
        Ok(())
    }

    fn pass(self: &Arc<Self>) -> Option<Pass> {
        let _permits = (
            self.flows.clone().try_acquire_owned().ok()?,
            ALL_FLOWS.try_acquire().ok()?,
        );
        Some(Pass {
            gate: self.clone(),
            _permits,
        })
    }

    fn allows(&self, address: Ipv4Addr, name: Option<&str>) -> bool {
        self.policy.borrow().allows(Some(address), name)
    }

    /// An allowed name for which the guest has been given this address.
    fn name_for(&self, address: Ipv4Addr) -> Option<String> {
        let learned = lock(&self.learned);
        let found = learned
            .names_of(address)
            .find(|name| self.allows(address, Some(name)));
        found.map(Into::into)
    }

    /// Returns once a change of the rules forbids a flow.
    async fn revoked(&self, address: Ipv4Addr, name: Option<&str>) {
        let mut policy = self.policy.subscribe();
        // The sender is in `self`.
        let _ = policy
            .wait_for(|policy| !policy.allows(Some(address), name))
            .await;
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        *lock(&self.gate.last_flow) = Instant::now();
    }
}

/// The kernel is asked each time, because the host's addresses may change.
fn is_another_host(address: Ipv4Addr) -> bool {
    (Socket::open().and_then(|mut socket| route::leads_out(&mut socket, address))).unwrap_or(false)
}
