use runxc_error::{Error, Result, Status};
use runxc_ipc::messages::setup::Request as Setup;
use runxc_monitor::TIME_LIMIT;
use runxc_protocol::Request;
use runxc_sandbox::{ExecProxy, Launch, ProcessNamespaces, ProxyIo, Streams, spawn_exec_proxy};
use runxc_spec::{ProcessSpec, Rights};
use runxc_sys::{fork, trace};

use crate::container::Container;

impl Container {
    /// The container's first process, as a pattern for others.
    pub fn process(&self) -> Result<ProcessSpec> {
        Ok(self.dir.config()?.process.unwrap_or_default())
    }

    /// Starts another process in the container. Returns the ID of its proxy, a child of the
    /// calling process.
    pub fn exec(&self, process: ProcessSpec, launch: &Launch) -> Result<i32> {
        self.exec_with(process, launch, ProxyIo::default())
    }

    /// [`exec`](Self::exec), with other descriptors than the caller's own.
    pub fn exec_with(&self, mut process: ProcessSpec, launch: &Launch, io: ProxyIo) -> Result<i32> {
        trace::begin("exec", &self.record.id);
        self.require("exec in", &[Status::Created, Status::Running])?;
        process.inherit_from(&self.process()?);
        let mut guest = Box::new(process.for_guest()?);
        let rights = &self.sandbox_record()?.resources.rights;
        if !rights.serve(&Rights::of(&guest)) {
            log::warn!(
                "the VM can use files only with the rights of its first process, as user {}",
                rights.uid
            );
        }
        let connection = self.connect(TIME_LIMIT)?;
        trace::step("guest reached");
        let namespaces = ProcessNamespaces::of_proxy(self.proxy()?)?;
        let streams = Streams::open(&process, launch, io, None)?;
        streams.refuse_listeners()?;
        guest.stdio = streams.for_guest();

        let request = Request::Exec {
            id: self.guest_name(),
            process: guest,
        };
        let proxy = ExecProxy {
            namespaces,
            connection,
            streams,
            request,
        };
        let (child, setup) = spawn_exec_proxy(&self.record.id, proxy)?;
        let pid = child.as_raw_pid();
        let start = || {
            self.record.cgroup.add(pid)?;
            trace::step("proxy started");
            setup.call(Setup::StartProcess, None)?;
            trace::step("process started");
            launch.write_pid(pid)?;
            setup.send(Setup::Detach, None)
        };
        let started = start();
        drop(setup);
        started
            .map(|()| pid)
            .map_err(|error| match fork::wait(child) {
                Ok(_) => error,
                Err(cause) => Error::Failed(format!("the process's proxy failed: {cause}")),
            })
    }
}
