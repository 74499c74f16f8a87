use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use runxc_protocol::{self as protocol, Namespace};

use super::Launch;
use crate::cgroup::{Cgroup, CgroupManager, HostLimits};
use crate::config::{self, Boot, Plan, Shape, UserNamespace};
use crate::error::{Context, Error, Result};
use crate::hooks::{self, Stage};
use crate::launch::{self, Director, Joined, Launcher};
use crate::monitor::{Client, Monitor};
use crate::stand_in::{StandIn, Streams};
use crate::store::{self, FileId, Folder, Lock, Record, Vm};
use crate::sys::channel::Listener;
use crate::sys::fork;
use crate::sys::process::Process;
use crate::{Container, Kernels, Runtime, Settings, Status, pod};

impl Runtime {
    /// Sets a container up, in a new VM or in that of its pod, and checks its command. If that
    /// fails, nothing is left. A new VM's kernel writes a verbose log to `kernel_log`.
    pub fn create(
        &self,
        id: &str,
        bundle: &Path,
        launch: &Launch,
        cgroups: CgroupManager,
        kernel_log: Option<File>,
    ) -> Result<Container> {
        let folder = Folder::new(&self.root, id)?;
        let what = format!("cannot use the bundle {}", bundle.display());
        let bundle = bundle.canonicalize().context(what)?;
        let config = config::read(&bundle.join("config.json"))?;
        let settings = Settings::load()?;
        let plan = Plan::new(config::parse(&config, "config.json")?, &bundle, &settings)?;
        let joined = Joined::open(&plan.namespaces)?;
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
            guest_name: random_name()?,
            vm: None,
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
            launch,
        };
        if let Err(error) = creation.run(&config, cgroups, kernel_log) {
            if let Err(error) = creation.container.destroy(&creation.lock) {
                log::warn!("{error}");
            }
            return Err(error);
        }
        Ok(creation.container)
    }
}

struct Creation<'a> {
    container: Container,
    lock: Lock,
    plan: &'a Plan,
    settings: &'a Settings,
    joined: &'a Joined,
    launch: &'a Launch,
}

impl Creation<'_> {
    fn run(
        &mut self,
        config: &[u8],
        cgroups: CgroupManager,
        kernel_log: Option<File>,
    ) -> Result<()> {
        let (plan, joined, folder) = (self.plan, self.joined, self.container.folder.clone());
        let record = &mut self.container.record;
        record.cgroup = Cgroup::locate(cgroups, plan.cgroups_path.as_deref(), &record.id)?;
        folder.save_config(config)?;
        self.save()?;

        // Of two containers that are created in one namespace at once, one must see the other.
        if let Some(network) = &joined.network {
            network
                .lock()
                .context("cannot lock the network namespace")?;
        }
        let pod = pod::find(&self.container.runtime, joined)?;
        let (monitor, client, network, shape) = match &pod {
            Some(pod) => {
                let (client, vm) = pod.join(&folder, plan, joined)?;
                let shape = vm.shape.clone();
                self.container.record.vm = Some(vm);
                (None, client, None, shape)
            }
            None => {
                let (shape, kernels) = (plan.shape(self.settings), Kernels::new(self.settings)?);
                let (monitor, client) =
                    Monitor::prepare(&folder.monitor_socket(), &shape, &kernels, kernel_log)?;
                let network =
                    Listener::bind(&folder.network_socket()).context("cannot make a socket")?;
                (Some(monitor), client, Some(network), shape)
            }
        };
        let mut guest = self.describe(pod.as_ref(), &shape.boot)?;
        let streams = Streams::open(&plan.process, self.launch)?;
        guest.process.stdio = streams.for_guest();

        let (director, helper) = launch::dialogue()?;
        let (own_client, state) = (client.try_clone()?, self.container.state());
        let stand_in = StandIn {
            plan,
            guest,
            state,
            streams,
            monitor: client,
            network,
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
        fork::wait(launcher).context("cannot wait for the launcher")?;
        self.direct_stand_in(&director?, own_client)
    }

    fn describe(&self, pod: Option<&pod::Pod>, boot: &Boot) -> Result<protocol::Container> {
        let shared = |file: &Option<File>, name| match file {
            Some(file) => pod::owner_of(pod, file, name).map(Namespace::Of),
            None => Ok(Namespace::New),
        };
        let profile = self
            .plan
            .seccomp
            .as_ref()
            .filter(|_| self.plan.options.wants_seccomp(boot));
        Ok(protocol::Container {
            id: self.container.guest_name(),
            root: self.container.guest_name(),
            pid_namespace: shared(&self.joined.pid, "pid")?,
            ipc_namespace: shared(&self.joined.ipc, "ipc")?,
            uts_namespace: shared(&self.joined.uts, "uts")?,
            seccomp: profile
                .map(crate::seccomp::compile)
                .transpose()
                .map_err(Error::flatten)?,
            ..self.plan.guest.clone()
        })
    }

    fn direct_launcher(&mut self, pid: i32, director: &Director, shape: Shape) -> Result<()> {
        let Plan {
            resources,
            limits,
            namespaces,
            ..
        } = self.plan;
        self.container.record.cgroup.create(
            pid,
            &HostLimits {
                resources,
                limits,
                vm: shape.size,
            },
        )?;
        self.save()?;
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

    fn direct_stand_in(&mut self, director: &Director, monitor: Client) -> Result<()> {
        monitor.hold()?;
        drop(monitor);
        let jail = self.container.vm()?.monitor.namespace("mnt");
        director.proceed(Some(jail.context("cannot open the VM's jail")?.as_fd()))?;
        director.done()?;

        let state = self.container.state();
        hooks::run(Stage::Prestart, &self.plan.hooks, &state)?;
        hooks::run(Stage::CreateRuntime, &self.plan.hooks, &state)?;
        director.proceed(None)?;
        director.done()?;

        self.launch.write_pid(state.pid)?;
        let memory = self.container.record.cgroup.folder("memory");
        let limit = memory.and_then(|folder| {
            File::options()
                .write(true)
                .open(folder.join("memory.max"))
                .ok()
        });
        director.proceed(limit.as_ref().map(AsFd::as_fd))?;
        self.container.set_status(Status::Created, &self.lock)
    }

    fn save(&self) -> Result<()> {
        self.container
            .folder
            .save(&self.container.record, &self.lock)
    }
}

fn random_name() -> Result<String> {
    let mut bytes = [0; 8];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut bytes, flags).context("cannot get random bytes")?;
    Ok(format!("{:016x}", u64::from_ne_bytes(bytes)))
}
