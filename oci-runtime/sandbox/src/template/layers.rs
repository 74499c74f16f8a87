//! Saves what a clone has changed as a layer above its template, and starts clones from layers.
//! With a private root that is all of a clone, so this is how one is put to sleep or forked.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use runxc_error::{Context, Result};
use runxc_monitor::{Client, TIME_LIMIT, call};
use runxc_protocol::Request;
use runxc_sys::mount::{self, Depth};
use runxc_vmm::Snapshot;

use super::Template;
use crate::helper::CLONE_NAME;
use crate::proxy::attachment;
use crate::sandbox::Sandbox;

const LABEL: &str = r#"{"version": 1, "layer": true}"#;

/// A clone that stands still, as its new layer has it. It runs on when this is dropped.
pub struct SavedLayer {
    monitor: Arc<Client>,
    is_to_run_on: bool,
    _suspension: UnixStream,
}

impl Template {
    /// A clone with these layers, from the lowest, for a template that
    /// [is for the agent](super::TemplateOptions::is_for_agent). Its container lasts as long as the
    /// connection that is returned, which becomes readable if the container ends first.
    pub fn spawn_from(&self, layers: &[File], hostname: &str) -> Result<(Sandbox, UnixStream)> {
        let (sandbox, monitor) = self.start_sandbox()?;
        (layers.iter()).try_for_each(|layer| monitor.add_layer(layer))?;
        monitor.load()?;
        monitor.resume()?;
        let attach = || attachment(CLONE_NAME.into(), Some(hostname.into()));
        let connection = self.hold_container(&sandbox, attach)?;
        Ok((sandbox, connection))
    }

    /// Reads all of a layer, to find any damage.
    pub fn check_layer(layer: File) -> Result<()> {
        Ok(Snapshot::open(layer).map(drop)?)
    }
}

impl Sandbox {
    /// Writes to an empty file the layer that goes above the lowest `kept` of this clone's own.
    pub fn save_layer(&self, file: &File, kept: usize) -> Result<SavedLayer> {
        let monitor = self.connect(TIME_LIMIT)?;
        let (mut connection, id) = (monitor.guest(TIME_LIMIT)?, CLONE_NAME.into());
        call(&mut connection, &Request::Suspend { id, freeze: true })?;
        let saved = SavedLayer {
            monitor,
            is_to_run_on: true,
            _suspension: connection,
        };
        (saved.monitor).save_layer(file, self.resources.ram, LABEL.into(), kept)?;
        Ok(saved)
    }

    /// Kills a template's VM now, though it is still in use.
    pub fn kill(&self) {
        (self.guard.iter()).for_each(|guard| _ = guard.family.launcher.kill(guard.serial));
    }
}

impl SavedLayer {
    /// For a clone that is to be killed, and must do nothing that its layer does not have.
    pub fn leave_paused(mut self) {
        self.is_to_run_on = false;
    }

    /// Makes the new layer the clone's highest, so that it shares those pages with its forks. A
    /// failure may end the clone.
    pub fn adopt(&self, file: &File) -> Result<()> {
        let reopen = || {
            let view = mount::clone_at(file, "", Depth::Top)?;
            mount::make_read_only(&view, Depth::Top)?;
            File::open(format!("/proc/self/fd/{}", view.as_raw_fd()))
        };
        (self.monitor).adopt_layer(&reopen().context("cannot open a layer for reading alone")?)
    }
}

impl Drop for SavedLayer {
    fn drop(&mut self) {
        // It fails for a VM that has been killed.
        let _ = self.is_to_run_on.then(|| self.monitor.resume());
    }
}
