use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use runxc_protocol::Request;
use rustix::thread::{CapabilitySet, move_into_link_name_space};

use super::Launch;
use crate::config::Rights;
use crate::error::{Context, Error, Result};
use crate::launch::{self, Helper};
use crate::monitor::{self, TIME_LIMIT};
use crate::report::{self, Role};
use crate::stand_in::{KILLED, Relay, Streams};
use crate::sys::{fork, privileges, signals};
use crate::{Container, ProcessSpec, Status, trace};

impl Container {
    /// The container's first process, as a pattern for others.
    pub fn process(&self) -> Result<ProcessSpec> {
        Ok(self.folder.config()?.process.unwrap_or_default())
    }

    /// Starts another process in the container. Returns the ID of its stand-in, a child of the
    /// calling process.
    pub fn exec(&self, mut process: ProcessSpec, launch: &Launch) -> Result<i32> {
        trace::begin("exec", &self.record.id);
        self.require("exec in", &[Status::Created, Status::Running])?;
        process.inherit_from(&self.process()?);
        let mut guest = Box::new(process.for_guest()?);
        let rights = &self.vm()?.shape.rights;
        if !rights.serve(&Rights::of(&guest)) {
            log::warn!(
                "the VM can use files only with the rights of its first process, as user {}",
                rights.uid
            );
        }
        let connection = self.connect(TIME_LIMIT)?;
        trace::step("guest reached");
        let namespaces = self.namespaces()?;
        let streams = Streams::open(&process, launch, None)?;
        guest.stdio = streams.for_guest();

        let (director, helper) = launch::dialogue()?;
        let request = Request::Exec {
            id: self.guest_name(),
            process: guest,
        };
        let stand_in = ExecStandIn {
            helper,
            namespaces,
            connection,
            streams,
            request,
        };
        let child = fork::fork(|| stand_in.run()).context("cannot fork")?;
        let pid = child.as_raw_pid();
        let direct = || {
            self.record.cgroup.add(pid)?;
            trace::step("stand-in started");
            director.proceed(None)?;
            director.done()?;
            trace::step("process started");
            launch.write_pid(pid)?;
            director.proceed(None)
        };
        let started = direct();
        drop(director);
        started
            .map(|()| pid)
            .map_err(|error| match fork::wait(child) {
                Ok(_) => error,
                Err(cause) => Error::Failed(format!("the process's stand-in failed: {cause}")),
            })
    }

    /// Those of the stand-in, but for its PID namespace, in the order in which to join them.
    fn namespaces(&self) -> Result<Vec<File>> {
        let stand_in = self.stand_in()?;
        let open = |name| {
            stand_in
                .namespace(name)
                .context("cannot open the container's namespaces")
        };
        let mut all = Vec::from_iter(launch::other_user_namespace(open("user")?)?);
        for name in ["net", "ipc", "uts", "mnt"] {
            all.push(open(name)?);
        }
        Ok(all)
    }
}

struct ExecStandIn {
    helper: Helper,
    namespaces: Vec<File>,
    connection: UnixStream,
    streams: Streams,
    request: Request,
}

impl ExecStandIn {
    fn run(self) -> u8 {
        report::crashes_of("the process's stand-in", Role::StandIn);
        let mut keep = self.streams.descriptors();
        keep.extend(report::log_descriptor());
        keep.extend(self.namespaces.iter().map(File::as_fd));
        keep.extend([self.helper.as_fd(), self.connection.as_fd()]);
        // SAFETY: this process uses nothing but `self` from here on.
        let isolated = unsafe { fork::keep_only(&keep, self.streams.errors()) };
        let Self {
            helper,
            namespaces,
            mut connection,
            streams,
            request,
        } = self;
        let signals = signals::block_all();
        let confine = || {
            isolated?;
            streams.start_session(c"runxc:exec");
            for namespace in namespaces {
                move_into_link_name_space(namespace.as_fd(), None)?;
            }
            privileges::become_root()?;
            privileges::restrict_to(CapabilitySet::empty())
        };
        let start = || {
            helper.wait()?;
            confine().context("cannot enter the container's namespaces")?;
            let failed =
                |error| Error::Failed(format!("unable to start container process: {error}"));
            monitor::call(&mut connection, &request).map_err(failed)?;
            helper.done()?;
            helper.wait()
        };
        if let Err(error) = start() {
            return helper.fail(&error);
        }
        // Without a status, the container or its VM has ended and taken the process along.
        Relay {
            connection,
            streams,
            signals,
        }
        .run(|| {})
        .unwrap_or(KILLED)
    }
}
