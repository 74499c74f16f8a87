//! Many sandboxes from one warm container, at the least cost: no engine, no record and no proxy.
//!
//! The caller talks to the guests itself, from any thread, and all of them end when it does.

mod file_threads;
mod layers;
mod stored;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use runxc_error::{Context, Error, Result, Status};
use runxc_ipc::messages::launcher;
use runxc_monitor::{Client, Source, TIME_LIMIT, VmSpec, call};
use runxc_network::Bridge;
use runxc_protocol::{self as protocol, Descriptor, Request, Session};
use runxc_spec::hooks::Stage;
use runxc_spec::{Plan, Settings, UserNamespace, VmResources, json};
use runxc_sys::{lock, privileges};
use rustix::fs::{MemfdFlags, memfd_create};

pub use self::layers::SavedLayer;
use crate::cgroup::{Budget, Cgroup};
use crate::clone_guard::{CloneGuard, Family, write_back};
use crate::helper::{CLONE_NAME, CloneSpec, Placement};
use crate::launcher::Launcher;
use crate::proxy::attachment;
use crate::sandbox::{Member, Network, Sandbox};

/// [`boot`](Self::boot) it once, [`keep`](Self::keep) that VM when it is warm, and then
/// [`spawn`](Self::spawn) clones.
pub struct Template {
    family: Arc<Family>,
    guest: protocol::Container,
    resources: VmResources,
    log: Option<OnOutput>,
}

/// A clone whose guest has yet to run. It is killed when dropped.
pub struct Standby(Sandbox, Arc<Client>);

impl Standby {
    pub fn is_alive(&self) -> bool {
        self.0.check_alive().is_ok()
    }

    /// Makes it fit for [`Template::learn_reads_from`], and slow.
    pub fn trace_reads(self) -> Result<Self> {
        self.1.trace_reads().map(|()| self)
    }
}

/// The bytes that the host writes to a private root.
const MOUNT_POINTS: u64 = 1 << 20;
/// What the guest's kernel has put off while it suspended, every clone would otherwise do again.
const REST: Duration = Duration::from_millis(100);

type OnOutput = Arc<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct TemplateOptions {
    /// How many bytes each VM may write to its root.
    pub scratch: u64,
    /// Gets the output of every VM, beside the caller's stderr.
    pub log: Option<OnOutput>,
    pub budget: Option<Budget>,
    /// Its VMs run no command of their own, only those that guest-init's agent is given. They
    /// keep their files in their own memory.
    pub is_for_agent: bool,
}

impl Template {
    /// `config` is the text of a config.json, and `scratch` how many bytes each VM may write to its
    /// root.
    pub fn start(config: &[u8], bundle: &Path, scratch: u64) -> Result<Arc<Self>> {
        let options = TemplateOptions {
            scratch,
            ..Default::default()
        };
        Self::start_with(config, bundle, options)
    }

    pub fn start_with(config: &[u8], bundle: &Path, options: TemplateOptions) -> Result<Arc<Self>> {
        Self::launch(config, bundle, options, None)
    }

    /// With `stored`, no VM is going to boot.
    fn launch(
        config: &[u8],
        bundle: &Path,
        mut options: TemplateOptions,
        stored: Option<VmResources>,
    ) -> Result<Arc<Self>> {
        if !privileges::is_host_root() {
            return Err(Error::Failed("only root can make clones".into()));
        }
        let settings = Settings::load()?;
        let mut plan = Plan::new(json::parse(config, "config.json")?, bundle, &settings)?;
        if Stage::ALL
            .iter()
            .any(|stage| !stage.of(&plan.hooks).is_empty())
            || !matches!(plan.namespaces.user, UserNamespace::Inherited)
            || !plan.disks.is_empty()
        {
            let reason = "clones have no engine";
            return Err(Error::refused(
                "a hook, a user namespace or a block device",
                reason,
            ));
        }
        let (resources, source) = match stored {
            Some(resources) => (resources, Source::Stream),
            None => {
                let resources = VmResources::of(&plan, &settings)?;
                let source = Source::boot(&resources, &settings)?;
                (resources, source)
            }
        };
        let mut guest = plan.for_guest(CLONE_NAME, &resources)?;
        let streams = [Descriptor::Null, Descriptor::Output, Descriptor::SameAs(1)];
        guest.process.stdio.descriptors = streams.into();
        if options.is_for_agent {
            (guest.process.args, guest.process.stdio) = Default::default();
            let size = std::mem::replace(&mut options.scratch, MOUNT_POINTS);
            (plan.guest.mounts).push(protocol::Mount::private_root(Some(size)));
            guest.mounts.extend(plan.guest.private_root().cloned());
        }

        let mut vm = VmSpec::new(resources.clone(), source)?;
        vm.has_small_clones = !options.is_for_agent;
        let has_writable_volume = plan.has_writable_volume();
        vm.file_threads = file_threads::needed_for(&plan);
        let placement = Placement::Clones(Box::new(CloneSpec {
            rootfs: plan.rootfs,
            guest: plan.guest,
            resources: plan.resources,
            scratch: options.scratch,
            budget: options.budget,
        }));
        let launcher = Launcher::spawn(
            guest.hostname.as_deref().unwrap_or(CLONE_NAME),
            Some(vm),
            placement,
        )?;
        launcher.enter_namespaces(&plan.namespaces.user)?;
        Ok(Arc::new(Self {
            family: Family::new(launcher, has_writable_volume)?,
            guest,
            resources,
            log: options.log,
        }))
    }

    /// Boots the VM that is to become the template, and starts its command. The output of this and
    /// of each clone goes to the caller's stderr, and `on_end` hears why it ended.
    pub fn boot(
        self: &Arc<Self>,
        bridge: Option<&Arc<Bridge>>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Sandbox> {
        let (mut sandbox, monitor) = self.start_sandbox()?;
        monitor.hold()?;
        sandbox.network = join(&monitor, bridge)?;
        let create = || Ok(Request::Create(Box::new(self.guest.clone())));
        let connection = self.hold_container(&sandbox, create)?;
        self.attend(connection, &monitor, on_end)?;
        let id = CLONE_NAME.into();
        call(&mut monitor.guest(TIME_LIMIT)?, &Request::Start { id })?;
        Ok(sandbox)
    }

    /// Ends the booted VM, and keeps its memory and files for the clones.
    pub fn keep(&self, booted: Sandbox) -> Result<()> {
        let file = memfd_create("snapshot", MemfdFlags::CLOEXEC);
        let file = File::from(file.context("cannot make a template")?);
        self.keep_through(booted, &file, Vec::new())
    }

    fn keep_through(&self, booted: Sandbox, file: &File, label: Vec<u8>) -> Result<()> {
        let suspended = booted.suspend()?;
        thread::sleep(REST);
        suspended.save(file, label)?;
        lock(&self.family.running).clear();
        self.use_snapshot(file)
    }

    fn use_snapshot(&self, file: &File) -> Result<()> {
        let request = launcher::Request::KeepSnapshot;
        (self.family.launcher.call(&request, Some(file.as_fd()))).map(drop)
    }

    /// A clone of the template, with a hostname of its own that ends in its serial number.
    pub fn spawn(
        self: &Arc<Self>,
        bridge: Option<&Arc<Bridge>>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Sandbox> {
        self.wake(self.prepare()?, bridge, on_end)
    }

    /// The larger part of a [`spawn`](Self::spawn), which can be done before the clone is needed.
    pub fn prepare(&self) -> Result<Standby> {
        let (sandbox, monitor) = self.start_sandbox()?;
        sandbox.load().map(|()| Standby(sandbox, monitor))
    }

    /// The rest of it.
    pub fn wake(
        self: &Arc<Self>,
        Standby(mut sandbox, monitor): Standby,
        bridge: Option<&Arc<Bridge>>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Sandbox> {
        monitor.resume()?;
        sandbox.network = join(&monitor, bridge)?;
        let stem = self.guest.hostname.as_deref().unwrap_or(CLONE_NAME);
        let hostname = format!(
            "{}-{}",
            &stem[..stem.floor_char_boundary(42)],
            sandbox.serial
        );
        let attach = || attachment(CLONE_NAME.into(), Some(hostname));
        let connection = self.hold_container(&sandbox, attach)?;
        self.attend(connection, &monitor, on_end)?;
        Ok(sandbox)
    }

    /// Ends a clone, which must be the only one. Later clones start with their own copy of the pages
    /// that it has written.
    pub fn learn_from(&self, clone: Sandbox) -> Result<()> {
        // One that has ended has nothing to teach.
        let written = clone.connect(TIME_LIMIT)?.working_set().unwrap_or_default();
        drop(clone);
        let request = launcher::Request::KeepWorkingSet(written.0);
        self.family.launcher.call(&request, None).map(drop)
    }

    /// The same for a later clone whose reads were [traced](Standby::trace_reads). Those after it
    /// start with the pages mapped that it has read.
    pub fn learn_reads_from(&self, clone: Sandbox) -> Result<()> {
        let read = clone.connect(TIME_LIMIT)?.read_set().unwrap_or_default();
        drop(clone);
        let request = launcher::Request::KeepReadSet(read.0);
        self.family.launcher.call(&request, None).map(drop)
    }

    fn start_sandbox(&self) -> Result<(Sandbox, Arc<Client>)> {
        let mut sandbox = Sandbox::start(&self.family.launcher, self.resources.clone())?;
        sandbox.guard = Some(CloneGuard {
            family: self.family.clone(),
            serial: sandbox.serial,
        });
        sandbox.containers.push(Member {
            name: CLONE_NAME.into(),
            status: Status::Running,
            proxy: None,
            // The launcher looks after it.
            cgroup: Cgroup::default(),
            network_socket: PathBuf::new(),
        });
        let monitor = sandbox.connect(TIME_LIMIT)?;
        Ok((sandbox, monitor))
    }

    /// Makes the request whose connection keeps the container alive.
    fn hold_container(
        &self,
        sandbox: &Sandbox,
        request: impl FnOnce() -> Result<Request>,
    ) -> Result<UnixStream> {
        let monitor = sandbox.connect(TIME_LIMIT)?;
        let mut connection = monitor.guest(TIME_LIMIT)?;
        call(&mut connection, &request()?).map_err(|error| monitor.explain(error))?;
        lock(&self.family.running).insert(sandbox.serial, monitor);
        Ok(connection)
    }

    /// Copies the container's output.
    fn attend(
        &self,
        connection: UnixStream,
        monitor: &Arc<Client>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<()> {
        let monitor = Arc::downgrade(monitor);
        let attend = || {
            let mut session = Session::new(connection)?;
            session.rare_output(1, Log(self.log.clone()));
            thread::Builder::new().spawn(move || {
                on_end(match session.wait(|| {}) {
                    Ok(exit) => format!("its command exited with status {}", exit.status()),
                    Err(_) => match monitor.upgrade().as_deref().and_then(Client::exit) {
                        Some(exit) => format!("its VM ended: {}", Error::from(exit)),
                        None => "its VM ended".to_owned(),
                    },
                });
            })
        };
        attend().map(drop).context("cannot start a thread")
    }

    /// Kills every VM, and returns once nothing is left of them.
    pub fn close(&self) -> Result<()> {
        let running = std::mem::take(&mut *lock(&self.family.running));
        if self.family.has_writable_volume {
            running.values().for_each(|vm| write_back(vm));
        }
        self.family
            .launcher
            .call(&launcher::Request::Close, None)
            .map(drop)
    }

    /// Whether no clone can be made any more, because the launcher has ended.
    pub fn is_lost(&self) -> bool {
        self.family.launcher.is_lost()
    }
}

fn join(monitor: &Client, bridge: Option<&Arc<Bridge>>) -> Result<Network> {
    let Some(bridge) = bridge else {
        return Ok(Network::Private);
    };
    let lease = bridge.lease().map_err(Error::flatten)?;
    let network = lease.connect(monitor).map_err(Error::flatten)?;
    call(
        &mut monitor.guest(TIME_LIMIT)?,
        &Request::SetNetwork(network),
    )?;
    Ok(Network::Bridge(lease))
}

/// Stderr, whose failure is no reason to break the command's pipe.
struct Log(Option<OnOutput>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = io::stderr().write_all(bytes);
        self.0.iter().for_each(|log| log(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
