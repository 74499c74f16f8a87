//! One VM of a nursery.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use runxc_protocol::{Request, Session, Task};

use super::{NAME, Nursery, lock};
use crate::error::{Context, Error, Result};
use crate::monitor::{self, Client, Patience, TIME_LIMIT, loss_warning};
use crate::network::{Bridge, Lease};
use crate::report::complain;

/// It is killed when dropped.
pub struct Instance {
    nursery: Arc<Nursery>,
    serial: u64,
    pub(super) monitor: Arc<Client>,
    lease: Option<Lease>,
}

impl Instance {
    pub(super) fn new(nursery: Arc<Nursery>, serial: u64, monitor: Client) -> Self {
        Self {
            nursery,
            serial,
            monitor: monitor.into(),
            lease: None,
        }
    }

    /// Connects to TCP ports on the guest's loopback, and does not keep the VM alive.
    pub fn dialler(&self) -> impl Fn(u16) -> Result<UnixStream> + Send + use<> {
        let monitor = self.monitor.clone();
        move |port| monitor.dial(port)
    }

    pub(super) fn join(&mut self, bridge: Option<&Arc<Bridge>>) -> Result<()> {
        let Some(bridge) = bridge else { return Ok(()) };
        let lease = self.lease.insert(bridge.lease().map_err(Error::flatten)?);
        let network = lease.connect(&*self.monitor).map_err(Error::flatten)?;
        let mut connection = self.monitor.guest(TIME_LIMIT)?;
        monitor::call(&mut connection, &Request::SetNetwork(network)).map(drop)
    }

    /// Makes the request that keeps the container alive, and copies its output from then on.
    pub(super) fn attend(
        &self,
        request: impl FnOnce(u64) -> Result<Request>,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<()> {
        let mut connection = self.monitor.guest(TIME_LIMIT)?;
        let answer = monitor::call(&mut connection, &request(self.serial)?);
        answer.map_err(|error| self.monitor.explain(error))?;
        lock(&self.nursery.vms).insert(self.serial, self.monitor.clone());
        let monitor = Arc::downgrade(&self.monitor);
        let attend = || {
            let mut session = Session::new(connection)?;
            session.output(1, Log)?;
            thread::Builder::new().spawn(move || {
                on_end(match session.wait(|| {}) {
                    Ok(exit) => format!("its command exited with status {}", exit.status()),
                    Err(_) => match monitor.upgrade().as_deref().and_then(Client::fate) {
                        Some(fate) => format!("its VM ended: {}", Error::from(fate)),
                        None => "its VM ended".to_owned(),
                    },
                });
            })
        };
        attend().map(drop).context("cannot start a thread")
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let (nursery, serial) = (self.nursery.clone(), self.serial);
        let running = lock(&nursery.vms).remove(&serial);
        let written_back = running.filter(|_| nursery.has_writable_volume).map(|vm| {
            thread::Builder::new().spawn(move || {
                write_back(&vm);
                nursery.end(serial);
            })
        });
        // A monitor that the guest has taken over would not end by itself.
        if !matches!(written_back, Some(Ok(_))) {
            self.nursery.end(serial);
        }
    }
}

/// Freezes a clone that is to be killed, and gets what it has stored to the host.
pub(super) fn write_back(vm: &Client) {
    let written = vm.guest(Patience::BRIEF.idle).and_then(|mut connection| {
        match monitor::call(&mut connection, &Request::Pause { id: NAME.into() }) {
            // Its command has ended, which wrote everything back.
            Err(Error::Failed(reason)) if reason.starts_with("container not running") => Ok(true),
            paused => paused.and_then(|_| vm.perform(&Task::WriteBack, Patience::BRIEF)),
        }
    });
    if let Err(error) = written
        && vm.fate().is_none()
    {
        complain(loss_warning(NAME, &error));
    }
}

/// Stderr, whose failure is no reason to break the command's pipe.
struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = io::stderr().write_all(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
