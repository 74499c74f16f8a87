//! Many VMs from one warm container, at the least cost: no engine, no record and no stand-in.
//!
//! A [`Nursery`] is a small process that forks a jailed monitor for each VM. The caller talks to
//! the guests itself, from any thread, and all of them end when it does.

mod instance;
mod layers;
mod process;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use runxc_protocol::{self as protocol, Descriptor, Request};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

pub use self::instance::Instance;
use self::process::Order;
use crate::config::{self, Plan, Shape, UserNamespace};
use crate::error::{Context, Error, Result};
use crate::hooks::Stage;
use crate::monitor::{self, Client, TIME_LIMIT};
use crate::network::Bridge;
use crate::sys::caller::{self, Caller};
use crate::sys::channel::Channel;
use crate::sys::{fork, privileges, signals};
use crate::{Settings, clock, manifest};

/// The container's name in each guest.
const NAME: &str = "function";

impl caller::Answer for Result<u64, String> {}

pub struct Nursery {
    caller: Caller,
    pid: Pid,
    /// By serial number, those whose guests run.
    vms: Arc<Mutex<BTreeMap<u64, Arc<Client>>>>,
    /// Whether what a VM writes can outlive it.
    has_writable_volume: bool,
    guest: protocol::Container,
    ram: u64,
}

impl Nursery {
    /// `config` is the text of a config.json, and `scratch` how many bytes each VM may write to its
    /// root. This forks, and fails in a process that has several threads.
    pub fn start(config: &[u8], bundle: &Path, scratch: u64) -> Result<Arc<Self>> {
        if !privileges::is_host_root() {
            return Err(Error::Failed("only root can make clones".into()));
        }
        let settings = Settings::load()?;
        let plan = Plan::new(config::parse(config, "config.json")?, bundle, &settings)?;
        if Stage::ALL
            .iter()
            .any(|stage| !stage.of(&plan.hooks).is_empty())
            || !matches!(plan.namespaces.user, UserNamespace::Inherited)
        {
            let reason = "clones have no engine";
            return Err(Error::refused("a hook or a user namespace", reason));
        }
        let shape = Shape::of(&plan, &settings)?;
        let mut guest = plan.for_guest(NAME, &shape)?;
        let streams = [Descriptor::Null, Descriptor::Output, Descriptor::SameAs(1)];
        guest.process.stdio.descriptors = streams.into();

        let (channel, other_end) = Channel::pair().context("cannot make a socket")?;
        let (ram, has_writable_volume) = (shape.ram, plan.has_writable_volume());
        let process = process::Process::prepare(other_end, plan, shape, scratch, &settings)?;
        let pid = fork::fork(|| process.run()).context("cannot fork")?;
        channel
            .set_time_limit(TIME_LIMIT)
            .context("cannot set a time limit")?;
        Ok(Arc::new(Self {
            caller: Caller::new(channel),
            pid,
            vms: Arc::default(),
            has_writable_volume,
            guest,
            ram,
        }))
    }

    /// Boots the VM that is to become the template, and starts its command. The output of this and
    /// of each clone goes to the caller's stderr, and `on_end` hears why it ended.
    pub fn boot(
        self: &Arc<Self>,
        bridge: Option<&Arc<Bridge>>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Instance> {
        let vms = self.vms.clone();
        clock::follow(move || lock(&vms).values().cloned().collect())?;
        let mut instance = self.fork_monitor()?;
        instance.monitor.hold()?;
        instance.join(bridge)?;
        instance.attend(
            |_| Ok(Request::Create(Box::new(self.guest.clone()))),
            on_end,
        )?;
        let mut connection = instance.monitor.guest(TIME_LIMIT)?;
        monitor::call(&mut connection, &Request::Start { id: NAME.into() })?;
        Ok(instance)
    }

    /// Ends the booted VM, and keeps its memory and files for the clones.
    pub fn keep(&self, template: Instance) -> Result<()> {
        let file = memfd_create("snapshot", MemfdFlags::CLOEXEC);
        let file = File::from(file.context("cannot make a template")?);
        let _suspension = template.monitor.suspend(NAME.into(), true)?;
        template.monitor.save(&file, self.ram, Vec::new())?;
        lock(&self.vms).clear();
        self.order(&Order::Keep, Some(file.as_fd())).map(drop)
    }

    /// A clone of the template, with a hostname of its own that ends in its serial number.
    pub fn spawn(
        self: &Arc<Self>,
        bridge: Option<&Arc<Bridge>>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Instance> {
        let mut instance = self.fork_monitor()?;
        instance.monitor.load()?;
        instance.monitor.resume()?;
        instance.join(bridge)?;
        let stem = self.guest.hostname.as_deref().unwrap_or(NAME);
        let hostname = |serial| format!("{}-{serial}", &stem[..stem.floor_char_boundary(42)]);
        let request = |serial| manifest::attachment(NAME.into(), Some(hostname(serial)));
        instance.attend(request, on_end)?;
        Ok(instance)
    }

    fn fork_monitor(self: &Arc<Self>) -> Result<Instance> {
        let (ours, theirs) = Channel::pair().context("cannot make a socket")?;
        let serial = self.order(&Order::Fork, Some(theirs.as_fd()))?;
        Ok(Instance::new(self.clone(), serial, Client::new(ours)?))
    }

    fn order(&self, order: &Order, fd: Option<BorrowedFd>) -> Result<u64> {
        let answer: (Result<u64, String>, _) = self.caller.call(order, fd).map_err(|error| {
            let cause = self.cause_of_end().unwrap_or_else(|| error.to_string());
            Error::Failed(format!("the process that makes clones has failed: {cause}"))
        })?;
        answer.0.map_err(Error::Failed)
    }

    fn cause_of_end(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = self
            .is_lost()
            .then(|| waitid(WaitId::Pid(self.pid), options))?;
        let signal = signals::Name(status.ok()??.terminating_signal()?);
        Some(format!("it was killed by {signal}"))
    }

    /// Kills every VM, and returns once nothing is left of them.
    pub fn close(&self) -> Result<()> {
        let vms = std::mem::take(&mut *lock(&self.vms));
        if self.has_writable_volume {
            vms.values().for_each(|vm| instance::write_back(vm));
        }
        self.order(&Order::Close, None).map(drop)
    }

    fn end(&self, serial: u64) {
        // A nursery that has gone has taken its VMs along.
        let _ = self.caller.channel.send(&Order::End(serial));
    }

    /// Whether no clone can be made any more, because the process that forks them has ended.
    pub fn is_lost(&self) -> bool {
        self.caller.channel.send(&Order::End(0)).is_err()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
