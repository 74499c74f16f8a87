//! `checkpoint` and `restore`.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use runxc_protocol::Task;
use runxc_vmm::Snapshot;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::kill::{GRACE, end};
use super::{Arrival, Options};
use crate::error::{Context, Error, Result};
use crate::manifest::Manifest;
use crate::monitor::{Client, Patience, TIME_LIMIT};
use crate::{Container, Runtime, Status, trace};

const SNAPSHOT: &str = "runxc.snapshot";
const PARTIAL: &str = "runxc.snapshot.partial";
/// Podman takes a checkpoint to be whole if this file of CRIU's is there.
const MARKER: &str = "inventory.img";

impl Container {
    /// Saves the container in a folder, and then removes it unless it is to go on. If that fails,
    /// the container is as before, and so is an earlier snapshot in the folder.
    pub fn checkpoint(&mut self, folder: &Path, leave_running: bool) -> Result<()> {
        trace::begin("checkpoint", &self.record.id);
        let lock = self.lock_for("checkpoint", &[Status::Running, Status::Paused])?;
        self.while_thawed_under(&lock, || self.save(folder, leave_running))?;
        // It is saved and has ended, whatever happens here.
        if !leave_running && let Err(error) = self.destroy(&lock) {
            log::warn!("the container is saved, but is not yet deleted: {error}");
        }
        Ok(())
    }

    fn save(&self, folder: &Path, leave_running: bool) -> Result<()> {
        let manifest = self.manifest()?;
        let what = format!("cannot write a snapshot in {}", folder.display());
        let file = open_partial(folder).context(&what)?;
        let save = || {
            let monitor = Client::connect(&self.folder.monitor_socket(), TIME_LIMIT)?;
            let (id, is_running) = (self.guest_name(), self.record.status != Status::Paused);
            let suspension = monitor.suspend(id.clone(), is_running)?;
            monitor.perform(&Task::NoteMappedFiles { id }, Patience::AMPLE)?;
            trace::step("mapped files noted");
            monitor.save(&file, manifest.ram(), manifest.to_vec()?)?;
            trace::step("snapshot written");
            publish(&file, folder).context(&what)?;
            trace::step("snapshot on disk");
            Ok((monitor, suspension))
        };
        let saved: Result<_> = save();
        // After a success it is the earlier snapshot, if there was one.
        let _ = fs::remove_file(folder.join(PARTIAL));
        let _paused = saved?;
        match leave_running {
            true => Ok(()),
            false => self.retire(),
        }
    }

    /// Ends a paused VM that lives on elsewhere. The stand-in gets to write the output that it has.
    pub(crate) fn retire(&self) -> Result<()> {
        let monitor = self.vm()?.monitor;
        // This keeps the stand-in from reporting a kill. It takes a connection of its own, because an
        // older monitor would let the VM run on if it closed the one that paused it.
        let asked = Client::connect(&self.folder.monitor_socket(), GRACE).and_then(|m| m.retire());
        if !(asked.is_ok() && monitor.ends_within(GRACE)) {
            end(monitor)?;
        }
        self.stops_within(GRACE);
        trace::step("VM ended");
        Ok(())
    }
}

/// Gives the partial file its name. After a failure, an earlier snapshot has that name again.
fn publish(file: &File, folder: &Path) -> std::io::Result<()> {
    let (partial, snapshot) = (folder.join(PARTIAL), folder.join(SNAPSHOT));
    let exchange = || renameat_with(CWD, &partial, CWD, &snapshot, RenameFlags::EXCHANGE);
    file.sync_all()?;
    // It fails if there is no earlier one, and on a few file systems.
    let was_exchanged = exchange().is_ok();
    if !was_exchanged {
        fs::rename(&partial, &snapshot)?;
    }
    let finished = match File::create_new(folder.join(MARKER)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(folder).and_then(|folder| folder.sync_all()),
    };
    if finished.is_err() && was_exchanged {
        exchange()?;
    }
    finished
}

/// It holds all of the guest's secrets.
fn open_partial(folder: &Path) -> std::io::Result<File> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let (path, mut options) = (folder.join(PARTIAL), File::options());
    options.write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW);
    loop {
        let file = options.open(&path)?;
        if file.try_lock().is_err() {
            return Err(std::io::Error::other("another is being written there"));
        }
        if file.metadata()?.len() == 0 {
            return Ok(file);
        }
        // A killed command left it. It may be an earlier snapshot, which containers have mapped.
        fs::remove_file(&path)?;
    }
}

impl Runtime {
    /// Starts a container from the snapshot in `folder`, on the files and network of `bundle`. All
    /// that start from one snapshot share its memory until they change it.
    pub fn restore(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        folder: &Path,
    ) -> Result<Container> {
        trace::begin("restore", id);
        let path = folder.join(SNAPSHOT);
        let what = format!("cannot restore from {}", path.display());
        let file = match File::open(&path) {
            // Podman would take the usual words to mean that the container's command is missing.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::Failed(format!("{what}: it is missing")));
            }
            file => file.context(&what)?,
        };
        let snapshot =
            Snapshot::open(file).map_err(|error| Error::Failed(format!("{what}: {error}")))?;
        trace::step("snapshot checked");
        let arrival = Arrival {
            manifest: &Manifest::parse(snapshot.label())?,
            snapshot: Some(&snapshot),
            check: &|_| Ok(()),
            prepare: &|_, _| Ok(()),
            fill: &mut |monitor| monitor.load().map(|()| trace::step("snapshot loaded")),
        };
        self.make(id, bundle, options, Some(arrival))
    }
}
