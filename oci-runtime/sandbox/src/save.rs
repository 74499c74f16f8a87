//! Saving a sandbox in a snapshot.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use runxc_error::{Result, Status};
use runxc_monitor::{Client, Patience, TIME_LIMIT, call};
use runxc_protocol::{Request, Task};
use runxc_sys::trace;

use crate::sandbox::{Member, Sandbox};

/// Containers that stand still, with all that they have stored on the host. When this is dropped
/// they run on, and so does their VM if that was saved.
pub struct Suspended {
    monitor: Arc<Client>,
    ram: u64,
    /// By their names.
    containers: Vec<(String, UnixStream)>,
}

impl Sandbox {
    pub fn suspend(&self) -> Result<Suspended> {
        self.suspend_through(self.connect(TIME_LIMIT)?)
    }

    pub(crate) fn suspend_through(&self, monitor: Arc<Client>) -> Result<Suspended> {
        let suspend = |container: &Member| {
            // The guest thaws what this freezes, so a paused container must be left alone.
            let (id, freeze) = (container.name.clone(), container.status != Status::Paused);
            let mut connection = monitor.guest(TIME_LIMIT)?;
            call(&mut connection, &Request::Suspend { id, freeze })?;
            Ok((container.name.clone(), connection))
        };
        let containers = self.containers.iter().map(suspend).collect::<Result<_>>()?;
        trace::step("container suspended");
        monitor.perform(&Task::WriteBack {}, Patience::AMPLE)?;
        trace::step("files written back");
        Ok(Suspended {
            monitor,
            ram: self.resources.ram,
            containers,
        })
    }
}

impl Suspended {
    /// Lets a restore tell whether they have changed since.
    pub fn note_mapped_files(&self) -> Result<()> {
        for (id, _) in &self.containers {
            self.monitor
                .perform(&Task::NoteMappedFiles { id: id.clone() }, Patience::AMPLE)?;
        }
        trace::step("mapped files noted");
        Ok(())
    }

    /// Pauses the VM, and writes its snapshot to an empty file.
    pub fn save(&self, file: &File, label: Vec<u8>) -> Result<()> {
        self.monitor.save(file, self.ram, label)?;
        trace::step("snapshot written");
        Ok(())
    }
}
