//! `create`, and the steps that `restore` and `migrate receive` have in common with it.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use runxc_error::{Context, Error, Result, Status, warn_of};
use runxc_ipc::channel::Listener;
use runxc_ipc::messages::setup::Request as Setup;
use runxc_monitor::{Source, VmSpec};
use runxc_protocol::{self as protocol, Namespace};
use runxc_sandbox::{
    BootTemplate, BootTemplates, Cgroup, ContainerSetup, HostLimits, Joined, Launcher, Mapped,
    Placement, Proxy, ProxyIo, Sandbox, SandboxRecord, SetupChannel, Streams, hooks,
};
use runxc_spec::hooks::Stage;
use runxc_spec::{Plan, Settings, UserNamespace, VmResources, json};
use runxc_sys::process::Process;
use runxc_sys::{FileId, trace};

use super::arrival::{Prepared, RestoreSource};
use crate::builder::{ContainerBuilder, Options};
use crate::container::{Container, Runtime};
use crate::store::{self, Lock, Record, StateDir};
use crate::{kubernetes, notify};

impl Runtime {
    /// Short for [`ContainerBuilder::create`].
    pub fn create(&self, id: &str, bundle: &Path, options: Options) -> Result<Container> {
        self.builder(id, bundle).options(options).create()
    }

    /// The sandbox that has the network namespace which a new container joins.
    fn find_pod(&self, joined: &Joined) -> Result<Option<(Sandbox, SandboxRecord)>> {
        let Some(network) = &joined.network else {
            return Ok(None);
        };
        // Of two containers that are created in one namespace at once, one must see the other.
        network
            .lock()
            .context("cannot lock the network namespace")?;
        let wanted = FileId::of(network).context("cannot identify the network namespace")?;
        if is_the_hosts(wanted, "net") {
            let reason = "a VM has its own kernel, and cannot share the host's network namespace";
            return Err(Error::refused(
                "linux.namespaces with the network of process 1",
                reason,
            ));
        }
        let mut members = self.list()?;
        members.retain(|other| {
            other
                .sandbox_record()
                .is_ok_and(|vm| vm.network_id == wanted && vm.monitor.is_alive())
                && other.status() != Status::Stopped
        });
        let open = |(first, rest): (&Container, _)| {
            Ok((first.sandbox_with(rest)?, first.sandbox_record()?.clone()))
        };
        members.split_first().map(open).transpose()
    }
}

fn is_the_hosts(namespace: FileId, kind: &str) -> bool {
    let host = File::open(format!("/proc/1/ns/{kind}")).and_then(|host| FileId::of(&host));
    host.is_ok_and(|host| host == namespace)
}

impl ContainerBuilder<'_> {
    /// Sets a container up, in a new VM or in that of its pod, and checks its command. If that
    /// fails, nothing is left.
    pub fn create(self) -> Result<Container> {
        trace::begin("create", self.id);
        Ok(self.build(None)?.container)
    }

    /// With `source`, its VM has yet to be filled.
    pub(super) fn build(self, source: Option<RestoreSource>) -> Result<Prepared> {
        let dir = StateDir::new(&self.runtime.root, self.id)?;
        let what = format!("cannot use the bundle {}", self.bundle.display());
        let bundle = self.bundle.canonicalize().context(what)?;
        let config = json::read(&bundle.join("config.json"))?;
        let settings = Settings::load()?;
        let mut plan = Plan::new(json::parse(&config, "config.json")?, &bundle, &settings)?;
        plan.guest
            .process
            .env
            .extend(self.env.into_iter().map(|entry| entry.into_bytes().into()));
        if self.is_notifying {
            notify::add_socket(&mut plan, &dir);
        }
        if self.options.is_sandbox || plan.starts_cri_o_pod() {
            kubernetes::size_pod(&mut plan, &settings)?;
        }
        if let Some(source) = &source {
            source.check_plan(&plan)?;
            if !plan.disks.is_empty() {
                return Err(Error::refused(
                    "a block device",
                    "the container had none when it was saved",
                ));
            }
        }
        trace::step("configuration checked");
        let joined = Joined::open(&plan.namespaces)?;
        let manifest = source.as_ref().map(|source| source.manifest);
        let random = runxc_sys::random().context("cannot get random bytes")?;
        let record = Record {
            version: store::VERSION,
            id: self.id.to_owned(),
            bundle,
            rootfs: plan.rootfs.path.clone(),
            annotations: plan.annotations.clone(),
            created: SystemTime::now(),
            status: Status::Creating,
            creator: Process::current().context("cannot read /proc/self")?,
            proxy: None,
            cgroup: Cgroup::default(),
            guest_name: match manifest {
                Some(manifest) => manifest.guest_name.clone(),
                None => format!("{:016x}", u64::from_ne_bytes(random)),
            },
            sandbox: None,
            stdio: Default::default(),
            updates: manifest.map(|m| m.updates.clone()).unwrap_or_default(),
            is_handed_over: false,
            departing: Vec::new(),
            volumes: Some(plan.volume_places()),
            is_arriving: false,
        };
        let mut creation = Creation {
            lock: dir.claim()?,
            container: Container {
                runtime: self.runtime.clone(),
                dir,
                record,
            },
            plan: &plan,
            settings: &settings,
            joined: &joined,
        };
        let made = creation.run(&config, self.options, self.io, source);
        let Creation {
            container, lock, ..
        } = creation;
        let setup = made.inspect_err(|_| warn_of(container.destroy(&lock)))?;
        Ok(Prepared {
            container,
            lock,
            setup,
        })
    }
}

struct Creation<'a> {
    container: Container,
    lock: Lock,
    plan: &'a Plan,
    settings: &'a Settings,
    joined: &'a Joined,
}

impl Creation<'_> {
    fn run(
        &mut self,
        config: &[u8],
        options: Options,
        io: ProxyIo,
        source: Option<RestoreSource>,
    ) -> Result<SetupChannel> {
        let (plan, dir) = (self.plan, self.container.dir.clone());
        let record = &mut self.container.record;
        let path = kubernetes::cgroups_path(plan, &record.id);
        record.cgroup = Cgroup::locate(options.cgroups, path.as_deref(), &record.id)?;
        let outer_limit = record.cgroup.parents_memory_limit();
        notify::prepare(plan, &dir)?;
        dir.save_config(config)?;
        self.save()?;
        trace::step("state written");

        let pod = self.join_pod(source.as_ref())?;
        if let Some(network) = self.joined.network.as_ref().filter(|_| plan.pod.is_some()) {
            runxc_network::refuse_firewall(network).map_err(Error::flatten)?;
        }
        let (resources, vm, template, network) = match &pod {
            Some(pod) => (pod.resources().clone(), None, None, None),
            None => {
                let (mut vm, template) =
                    self.new_vm(source.as_ref(), outer_limit, options.kernel_log.is_some())?;
                (vm.kernel_log, vm.takes_disks) = (options.kernel_log, plan.takes_disks());
                (vm.is_multi_queue, vm.has_request_port) = (true, true);
                vm.dax = plan.options.dax(self.settings, source.is_some());
                vm.listen(&dir.monitor_socket())?;
                let network =
                    Listener::bind(&dir.network_socket()).context("cannot make a socket")?;
                (vm.resources.clone(), Some(vm), template, Some(network))
            }
        };
        if let Some(source) = source.as_ref().filter(|_| pod.is_some()) {
            source.manifest.resources_under(plan, self.settings)?;
        }
        let mut guest = self.describe(pod.as_ref(), &resources)?;
        let common_volumes = pod.as_ref().map(|pod| pod.share_volumes(plan, &mut guest));
        let earlier = source.as_ref().map(|source| &source.manifest.stdio);
        let streams = Streams::open(&plan.process, &options.launch, io, earlier)?;
        guest.process.stdio = streams.for_guest();
        self.container.record.stdio = streams.for_guest();
        let mut container = ContainerSetup {
            elastic_in: None,
            rootfs: plan.rootfs.clone(),
            hooks: plan.hooks.clone(),
            guest,
            state: self.container.state(),
            network,
            allow_spoofing: plan.may_spoof(),
            common_volumes: common_volumes.transpose()?.unwrap_or_default(),
            mapped_volumes: Mapped::open(&plan.rootfs)?,
            supervisor: options.supervisor,
            origin: source.as_ref().map(|source| source.origin),
        };

        let launcher = self.start_launcher(vm, &resources)?;
        if pod.is_none() && (resources.ceiling.is_some() || plan.pod.is_some()) {
            container.elastic_in = self.container.record.cgroup.dir("memory").map(Into::into);
        }
        if let Some(pod) = pod
            .as_ref()
            .filter(|_| kubernetes::is_workload(&plan.annotations))
        {
            pod.follow_cpu_sets(Some(&self.container.record.cgroup))?;
        }
        let is_joining = pod.is_some();
        let mut sandbox = pod.map_or_else(|| Sandbox::start(&launcher, resources), Ok)?;
        for disk in &plan.disks {
            container.guest.devices.push(sandbox.plug_disk(disk)?);
        }
        let hold = sandbox.share_hold()?;
        let (proxy, setup) = launcher.start_proxy(Proxy {
            container,
            streams,
            hold,
        })?;
        self.record_helpers(&sandbox, proxy, &setup)?;
        trace::step("helpers started");
        if let Some(template) = &template {
            template.renew(&sandbox)?;
        }
        self.set_up_proxy(&mut sandbox, &setup)?;
        if let Some(template) = &template {
            warn_of(template.learn_from(&sandbox));
        }
        options.launch.write_pid(self.container.state().pid)?;
        if source.is_some() {
            self.container.repeat_updates(&sandbox)?;
        } else {
            trace::step("container set up in the guest");
            if is_joining {
                sandbox.follow_memory_limit()?;
            } else if outer_limit.is_some() {
                self.container.sandbox_with(&[])?.follow_memory_limit()?;
            }
            self.container.detach(&setup)?;
            self.container.set_status(Status::Created, &self.lock)?;
        }
        Ok(setup)
    }

    fn join_pod(&mut self, source: Option<&RestoreSource>) -> Result<Option<Sandbox>> {
        let found = self.container.runtime.find_pod(self.joined)?;
        let monitor = found.as_ref().map(|(pod, _)| pod.monitor());
        if let Some(source) = source.filter(|source| source.pod != monitor) {
            return Err(Error::refused(
                "this network namespace",
                match source.pod {
                    Some(_) => "the containers of a pod must all name the same one",
                    None => "another container's VM is using it",
                },
            ));
        }
        let Some((mut pod, record)) = found else {
            return Ok(None);
        };
        pod.join(
            &self.container.dir.monitor_socket(),
            self.plan,
            self.joined,
            source.is_some(),
        )?;
        self.container.record.sandbox = Some(record);
        Ok(Some(pod))
    }

    fn new_vm(
        &self,
        source: Option<&RestoreSource>,
        outer_limit: Option<u64>,
        logs_boot: bool,
    ) -> Result<(VmSpec, Option<BootTemplate>)> {
        if let Some(source) = source {
            let resources = source.manifest.resources_under(self.plan, self.settings)?;
            return Ok((VmSpec::new(resources, source.for_monitor()?)?, None));
        }
        let resources = VmResources::of(self.plan, &self.settings.within(outer_limit))?;
        if !logs_boot && !self.plan.options.wants_cold_boot(self.settings) {
            return BootTemplates::new(self.settings).vm(resources);
        }
        let source = Source::boot(&resources, self.settings)?;
        Ok((VmSpec::new(resources, source)?, None))
    }

    fn describe(&self, pod: Option<&Sandbox>, vm: &VmResources) -> Result<protocol::Container> {
        let shared = |file: &Option<File>, kind| {
            let Some(file) = file else {
                return Ok(Namespace::New);
            };
            let wanted = FileId::of(file).context("cannot identify a namespace")?;
            if self.plan.starts_cri_o_pod() && !is_the_hosts(wanted, kind) {
                return Ok(Namespace::New);
            }
            let owner = pod.and_then(|pod| pod.owner_of(wanted, kind));
            owner.map(Namespace::Of).ok_or_else(|| {
                let reason = "it can be shared only with a runxc container in the same VM, so \
                              share the network namespace too";
                Error::refused(format!("linux.namespaces with this {kind} path"), reason)
            })
        };
        Ok(protocol::Container {
            pid_namespace: shared(&self.joined.pid, "pid")?,
            ipc_namespace: shared(&self.joined.ipc, "ipc")?,
            uts_namespace: shared(&self.joined.uts, "uts")?,
            ..self.plan.for_guest(&self.container.guest_name(), vm)?
        })
    }

    /// Returns it in the container's cgroup and namespaces.
    fn start_launcher(&mut self, vm: Option<VmSpec>, size: &VmResources) -> Result<Launcher> {
        let Plan {
            resources,
            limits,
            namespaces,
            ..
        } = self.plan;
        let placement = Placement::Container {
            joined: self.joined.try_clone()?,
            new_user_namespace: matches!(namespaces.user, UserNamespace::New { .. }),
            oom_score_adj: self.plan.guest.process.oom_score_adj,
        };
        let record = &mut self.container.record;
        let launcher = Launcher::spawn(&record.id, vm, placement)?;
        let memory = self.plan.pod.as_ref().unwrap_or(limits).memory_bytes();
        if memory.is_some() && self.plan.writes_to_host_memory() {
            record.cgroup.allow_for_files();
        }
        let memory = memory.map(|_| record.cgroup.memory_limit(size));
        record.cgroup.create(
            launcher.pid(),
            &HostLimits {
                resources,
                limits,
                memory,
            },
        )?;
        if memory.is_some() && size.ceiling.is_some() && record.cgroup.dir("memory").is_none() {
            let reason = "without a cgroup, only the VM's size holds the guest to its limit";
            return Err(Error::refused("a ceiling above the limits", reason));
        }
        self.save()?;
        trace::step("cgroup made");
        launcher.enter_namespaces(&namespaces.user)?;
        Ok(launcher)
    }

    fn record_helpers(
        &mut self,
        sandbox: &Sandbox,
        proxy: Process,
        setup: &SetupChannel,
    ) -> Result<()> {
        let record = &mut self.container.record;
        record.proxy = Some(proxy);
        if record.sandbox.is_none() {
            let network_id = proxy.namespace("net").and_then(|file| FileId::of(&file));
            if network_id.is_err() && proxy.ends_within(Duration::from_secs(5)) {
                // It has said why.
                setup.receive()?;
            }
            record.sandbox = Some(SandboxRecord {
                monitor: sandbox.monitor(),
                resources: sandbox.resources().clone(),
                network: self.plan.namespaces.network.clone(),
                network_id: network_id.context("cannot open the container's network namespace")?,
            });
        }
        self.save()
    }

    fn set_up_proxy(&self, sandbox: &mut Sandbox, setup: &SetupChannel) -> Result<()> {
        let jail = sandbox.open_jail(self.container.dir.monitor_socket())?;
        trace::step("VM started");
        setup.call(Setup::MountRootfs, Some(jail.as_fd()))?;
        trace::step("root and volumes mounted");

        let state = self.container.state();
        hooks::run(Stage::Prestart, &self.plan.hooks, &state)?;
        hooks::run(Stage::CreateRuntime, &self.plan.hooks, &state)?;
        trace::step("hooks run");
        let counters = sandbox
            .cgroup()
            .unwrap_or(&self.container.record.cgroup)
            .oom_counters();
        setup.call(Setup::JoinSandbox, counters.as_ref().map(AsFd::as_fd))
    }

    fn save(&self) -> Result<()> {
        self.container.dir.save(&self.container.record, &self.lock)
    }
}

impl Container {
    /// From here on the proxy no longer ends with this process.
    pub(super) fn detach(&self, setup: &SetupChannel) -> Result<()> {
        let memory = self.record.cgroup.dir("memory");
        let open = |dir: &Path| {
            File::options()
                .write(true)
                .open(dir.join("memory.max"))
                .ok()
        };
        setup.send(
            Setup::Detach,
            memory.and_then(open).as_ref().map(AsFd::as_fd),
        )
    }
}
