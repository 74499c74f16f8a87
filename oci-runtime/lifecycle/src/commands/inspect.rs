use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use runxc_error::{Error, Result, Status};
use runxc_monitor::{Client, TIME_LIMIT};
use runxc_network::localhost::{self, PortForwarder};
use runxc_protocol::{ProcessInfo, Reply, Request, Stats};

use crate::container::Container;

impl Container {
    /// The container's processes, as the guest tells of them.
    pub fn processes(&self) -> Result<Vec<ProcessInfo>> {
        match self.inquire(&Request::Processes {
            id: self.guest_name(),
        })? {
            Reply::Processes(processes) => Ok(processes),
            _ => Err(unfitting()),
        }
    }

    /// The counters of the container's cgroup in the guest.
    pub fn stats(&self) -> Result<Stats> {
        match self.inquire(&Request::Stats {
            id: self.guest_name(),
        })? {
            Reply::Stats(stats) => Ok(stats),
            _ => Err(unfitting()),
        }
    }

    /// A connection to a TCP port on the loopback of the container's VM.
    pub fn dial(&self, port: u16) -> Result<UnixStream> {
        Client::connect(&self.dir.monitor_socket(), TIME_LIMIT)?.dial(port)
    }

    /// A listener that gets the connections which programs on the host make to 127.0.0.1 in the
    /// network namespace of a pod's sandbox.
    pub fn catch_localhost(&self) -> Result<(TcpListener, PortForwarder)> {
        localhost::catch(&self.network_namespace()?).map_err(Error::flatten)
    }

    /// Waits for the container to stop, and says whether it has.
    pub fn stops_within(&self, limit: Duration) -> bool {
        self.record
            .proxy
            .is_none_or(|proxy| proxy.ends_within(limit))
    }

    fn inquire(&self, request: &Request) -> Result<Reply> {
        if matches!(self.status(), Status::Creating | Status::Stopped) {
            return Err(Error::NotRunning);
        }
        self.while_thawed(|| self.ask(request, TIME_LIMIT))
    }
}

fn unfitting() -> Error {
    Error::Failed("the guest gave an answer that does not fit".into())
}
