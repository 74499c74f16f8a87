//! The proxy of a process that `exec` starts.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use runxc_error::{Context, Error, Result};
use runxc_ipc::messages::setup::Request as Setup;
use runxc_ipc::parcel::fd;
use runxc_protocol::Request;
use runxc_sys::{privileges, signals};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::relay::{KILLED, Relay};
use super::streams::Streams;
use crate::namespaces::ProcessNamespaces;
use crate::setup::SetupPeer;

#[derive(Serialize, Deserialize)]
pub struct ExecProxy {
    pub namespaces: ProcessNamespaces,
    /// A new one to guest-init.
    #[serde(with = "fd")]
    pub connection: UnixStream,
    pub streams: Streams,
    pub request: Request,
}

impl ExecProxy {
    /// The life of a helper process.
    pub(crate) fn run(self, setup: &SetupPeer) -> u8 {
        match self.start(setup) {
            // Without a status, the container or its VM has ended and taken the process along.
            Ok(relay) => relay.run(|| {}).unwrap_or(KILLED),
            Err(error) => setup.fail(&error),
        }
    }

    fn start(mut self, setup: &SetupPeer) -> Result<Relay> {
        let mut keep = vec![setup.as_fd(), self.connection.as_fd()];
        keep.extend(self.namespaces.descriptors());
        // SAFETY: this process has nothing but `self` and `setup`.
        unsafe {
            self.streams
                .adopt("the process's proxy", c"runxc:exec", &keep)
        }?;
        let signals = signals::block_all();
        setup.wait_for(Setup::StartProcess)?;
        let confined = self
            .namespaces
            .enter()
            .and_then(|()| privileges::restrict_to(CapabilitySet::empty()));
        confined.context("cannot enter the container's namespaces")?;
        let failed = |error| Error::Failed(format!("unable to start container process: {error}"));
        runxc_monitor::call(&mut self.connection, &self.request).map_err(failed)?;
        setup.done()?;
        setup.wait_for(Setup::Detach)?;
        Ok(Relay {
            connection: self.connection,
            streams: self.streams,
            signals,
        })
    }
}
