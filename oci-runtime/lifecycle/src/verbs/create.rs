use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, SystemTime};

use runxc_protocol::{self as protocol, Namespace};

use super::{Arrival, Launch};
use crate::cgroup::{Cgroup, CgroupManager, HostLimits};
use crate::config::{self, Plan, Shape, UserNamespace};
use crate::error::{Context, Error, Result, warn_of};
use crate::hooks::{self, Stage};
use crate::launch::{self, Director, Joined, Launcher};
use crate::monitor::{Client, Guest, Monitor};
use crate::pod::{self, Pod};
use crate::stand_in::{StandIn, Streams};
use crate::store::{self, FileId, Folder, Lock, Record, Vm};
use crate::sys::channel::Listener;
use crate::sys::process::Process;
use crate::sys::{self, fork};
use crate::{Container, Kernels, Runtime, Settings, Status, trace};

/// What a new container takes from its caller.
#[derive(Debug, Default)]
pub struct Options {
    pub launch: Launch,
    pub cgroups: CgroupManager,
    /// A new VM's kernel writes a verbose log here.
    pub kernel_log: Option<File>,
    /// It is the first container of a Kubernetes pod, whose annotations give the VM's size.
    pub is_sandbox: bool,
    /// The container is killed when the other end closes. That end reads a line with
    /// [`OOM_NOTICE`](crate::OOM_NOTICE) for each OOM kill.
    pub supervisor: Option<UnixStream>,
}

impl Runtime {
    /// Sets a container up, in a new VM or in that of its pod, and checks its command. If that
    /// fails, nothing is left.
    pub fn create(&self, id: &str, bundle: &Path, options: Options) -> Result<Container> {
        trace::begin("create", id);
        self.make(id, bundle, options, None)
    }

    pub(crate) fn make(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        arrival: Option<Arrival>,
    ) -> Result<Container> {
        let folder = Folder::new(&self.root, id)?;
        let what = format!("cannot use the bundle {}", bundle.display());
        let bundle = bundle.canonicalize().context(what)?;
        let config = config::read(&bundle.join("config.json"))?;
        let settings = Settings::load()?;
        let mut plan = Plan::new(config::parse(&config, "config.json")?, &bundle, &settings)?;
        if options.is_sandbox {
            plan.size_for_pod()?;
        }
        if let Some(arrival) = &arrival {
            arrival.check_plan(&plan)?;
        }
        trace::step("configuration checked");
        let joined = Joined::open(&plan.namespaces)?;
        let manifest = arrival.as_ref().map(|arrival| arrival.manifest);
        let record = Record {
            version: store::VERSION,
            id: id.to_owned(),
            bundle,
            rootfs: plan.rootfs.clone(),
            annotations: plan.annotations.clone(),
            created: SystemTime::now(),
            status: Status::Creating,
            creator: Process::current().context("cannot read /proc/self")?,
            stand_in: None,
            cgroup: Cgroup::default(),
            guest_name: match manifest {
                Some(manifest) => manifest.guest_name.clone(),
                None => format!("{:016x}", u64::from_ne_bytes(sys::random()?)),
            },
            vm: None,
            stdio: Default::default(),
            updates: manifest.map(|m| m.updates.clone()).unwrap_or_default(),
            is_handed_over: false,
            departing: Vec::new(),
            volumes: Some(plan.volume_places()),
        };
        let lock = folder.claim()?;
        let container = Container {
            runtime: self.clone(),
            folder,
            record,
        };
        let mut creation = Creation {
            container,
            lock,
            plan: &plan,
            settings: &settings,
            joined: &joined,
            must_stay: false,
        };
        if let Err(error) = creation.run(&config, options, arrival) {
            if !creation.must_stay {
                warn_of(creation.container.destroy(&creation.lock));
            }
            return Err(error);
        }
        Ok(creation.container)
    }
}

pub(super) struct Creation<'a> {
    pub container: Container,
    pub lock: Lock,
    /// It may have run here, and its record is how anyone can tell.
    pub must_stay: bool,
    plan: &'a Plan,
    settings: &'a Settings,
    joined: &'a Joined,
}

impl Creation<'_> {
    fn run(&mut self, config: &[u8], options: Options, arrival: Option<Arrival>) -> Result<()> {
        let (plan, joined, folder) = (self.plan, self.joined, self.container.folder.clone());
        let record = &mut self.container.record;
        record.cgroup = Cgroup::locate(options.cgroups, plan.cgroups_path.as_deref(), &record.id)?;
        folder.save_config(config)?;
        self.save()?;
        trace::step("state written");

        // Of two containers that are created in one namespace at once, one must see the other.
        if let Some(network) = &joined.network {
            network
                .lock()
                .context("cannot lock the network namespace")?;
        }
        let pod = pod::find(&self.container.runtime, joined)?;
        let (monitor, client, network, shape) = match &pod {
            Some(_) if arrival.is_some() => {
                let reason = "another container's VM is using it";
                return Err(Error::refused("this network namespace", reason));
            }
            Some(pod) => {
                let (client, vm) = pod.join(&folder, plan, joined)?;
                let shape = vm.shape.clone();
                self.container.record.vm = Some(vm);
                (None, client, None, shape)
            }
            None => {
                let (shape, guest) = self.new_vm(arrival.as_ref())?;
                let socket = folder.monitor_socket();
                let (monitor, client) =
                    Monitor::prepare(&socket, &shape, guest, options.kernel_log)?;
                let network =
                    Listener::bind(&folder.network_socket()).context("cannot make a socket")?;
                (Some(monitor), client, Some(network), shape)
            }
        };
        let mut guest = self.describe(pod.as_ref(), &shape)?;
        let common_volumes = match &self.container.record.vm {
            Some(vm) => pod::volumes::make_common(plan, vm, &mut guest),
            None => Vec::new(),
        };
        let earlier = arrival.as_ref().map(|arrival| &arrival.manifest.stdio);
        let streams = Streams::open(&plan.process, &options.launch, earlier)?;
        guest.process.stdio = streams.for_guest();
        self.container.record.stdio = streams.for_guest();

        let (director, helper) = launch::dialogue()?;
        let (own_client, state) = (client.try_clone()?, self.container.state());
        let stand_in = StandIn {
            plan,
            guest,
            state,
            streams,
            monitor: client.into(),
            network,
            common_volumes,
            supervisor: options.supervisor,
            origin: arrival.as_ref().map(Arrival::origin),
        };
        let launcher = Launcher {
            helper,
            joined,
            monitor,
            stand_in,
        };
        let launcher = fork::fork(|| launcher.run()).context("cannot fork")?;
        let launched = self.direct_launcher(launcher.as_raw_pid(), &director, shape);
        // On failure this drops the director, which ends the launcher's wait.
        let director = launched.map(|()| director);
        fork::wait(launcher).context("the container's launcher failed")?;
        let director = director?;
        trace::step("helpers started");
        self.direct_stand_in(&director, own_client, pod.as_ref())?;
        options.launch.write_pid(self.container.state().pid)?;
        match arrival {
            Some(arrival) => self.arrive(&director, arrival),
            None => {
                trace::step("container set up in the guest");
                self.release(&director)?;
                self.container.set_status(Status::Created, &self.lock)
            }
        }
    }

    fn new_vm<'s>(&self, arrival: Option<&Arrival<'s>>) -> Result<(Shape, Guest<'s>)> {
        let Some(arrival) = arrival else {
            let shape = Shape::of(self.plan, self.settings)?;
            let guest = Guest::kernel(&shape, &Kernels::new(self.settings)?)?;
            return Ok((shape, guest));
        };
        let shape = arrival.manifest.shape_under(self.plan, self.settings)?;
        Ok((
            shape,
            arrival.snapshot.map_or(Guest::Batches, Guest::Snapshot),
        ))
    }

    fn describe(&self, pod: Option<&Pod>, shape: &Shape) -> Result<protocol::Container> {
        let shared = |file: &Option<File>, name| match file {
            Some(file) => pod::owner_of(pod, file, name).map(Namespace::Of),
            None => Ok(Namespace::New),
        };
        Ok(protocol::Container {
            pid_namespace: shared(&self.joined.pid, "pid")?,
            ipc_namespace: shared(&self.joined.ipc, "ipc")?,
            uts_namespace: shared(&self.joined.uts, "uts")?,
            ..self.plan.for_guest(&self.container.guest_name(), shape)?
        })
    }

    fn direct_launcher(&mut self, pid: i32, director: &Director, shape: Shape) -> Result<()> {
        let Plan {
            resources,
            limits,
            namespaces,
            ..
        } = self.plan;
        let record = &mut self.container.record;
        let memory = self.plan.pod.as_ref().unwrap_or(limits).memory_bytes();
        let memory = memory.map(|_| shape.host_memory());
        record.cgroup.create(
            pid,
            &HostLimits {
                resources,
                limits,
                memory,
            },
        )?;
        if memory.is_some() && shape.ceiling.is_some() && record.cgroup.folder("memory").is_none() {
            let reason = "without a cgroup, only the VM's size holds the guest to its limit";
            return Err(Error::refused("a ceiling above the limits", reason));
        }
        self.save()?;
        trace::step("cgroup made");
        director.proceed(None)?;
        if let UserNamespace::New { uids, gids } = &namespaces.user {
            director.done()?;
            launch::map_ids(pid, uids, gids)?;
            director.proceed(None)?;
        }
        let record = &mut self.container.record;
        let monitor = record.vm.is_none().then(|| director.forked()).transpose()?;
        let stand_in = director.forked()?;
        record.stand_in = Some(stand_in);
        if let Some(monitor) = monitor {
            let network_id = stand_in.namespace("net").and_then(|file| FileId::of(&file));
            if network_id.is_err() && stand_in.ends_within(Duration::from_secs(5)) {
                // It has said why.
                director.done()?;
            }
            let network_id = network_id.context("cannot open the container's network namespace")?;
            let network = namespaces.network.clone();
            record.vm = Some(Vm {
                monitor,
                shape,
                network,
                network_id,
            });
        }
        self.save()
    }

    fn direct_stand_in(
        &mut self,
        director: &Director,
        monitor: Client,
        pod: Option<&Pod>,
    ) -> Result<()> {
        monitor.hold()?;
        trace::step("VM started");
        drop(monitor);
        let jail = self.container.vm()?.monitor.namespace("mnt");
        director.proceed(Some(jail.context("cannot open the VM's jail")?.as_fd()))?;
        director.done()?;
        trace::step("root and volumes mounted");

        let state = self.container.state();
        hooks::run(Stage::Prestart, &self.plan.hooks, &state)?;
        hooks::run(Stage::CreateRuntime, &self.plan.hooks, &state)?;
        trace::step("hooks run");
        let cgroup = pod.and_then(Pod::cgroup_of_monitor);
        let counters = cgroup
            .unwrap_or(&self.container.record.cgroup)
            .oom_counters();
        director.proceed(counters.as_ref().map(AsFd::as_fd))?;
        director.done()
    }

    /// From here on the stand-in no longer ends with this process.
    pub(super) fn release(&self, director: &Director) -> Result<()> {
        let memory = self.container.record.cgroup.folder("memory");
        let open = |folder: &Path| {
            File::options()
                .write(true)
                .open(folder.join("memory.max"))
                .ok()
        };
        director.proceed(memory.and_then(open).as_ref().map(AsFd::as_fd))
    }

    fn save(&self) -> Result<()> {
        self.container
            .folder
            .save(&self.container.record, &self.lock)
    }
}
