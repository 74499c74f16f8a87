//! `checkpoint` and `restore`.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use runxc_vmm::Snapshot;

use super::create::{Arrival, Options};
use super::kill::end;
use crate::error::{Context, Error, Result};
use crate::manifest::Manifest;
use crate::monitor::{Client, TIME_LIMIT};
use crate::{Container, Runtime, Status};

const SNAPSHOT: &str = "runxc.snapshot";
const PARTIAL: &str = "runxc.snapshot.partial";
/// Podman takes a checkpoint to be whole if this file of CRIU's is there.
const MARKER: &str = "inventory.img";

impl Container {
    /// Saves the container in a folder, and then removes it unless it is to go on. If that fails,
    /// the container is as before, and so is an earlier snapshot in the folder.
    pub fn checkpoint(&mut self, folder: &Path, leave_running: bool) -> Result<()> {
        let lock = self.lock_for("checkpoint", &[Status::Running, Status::Paused])?;
        self.while_thawed_under(&lock, || self.save(folder, leave_running))?;
        match leave_running {
            true => Ok(()),
            false => self.destroy(&lock),
        }
    }

    fn save(&self, folder: &Path, leave_running: bool) -> Result<()> {
        let manifest = self.manifest(&self.plan()?)?;
        let what = format!("cannot write a snapshot in {}", folder.display());
        let file = open_partial(folder).context(&what)?;
        let monitor = Client::connect(&self.folder.monitor_socket(), TIME_LIMIT)?;
        let save = || {
            // The guest thaws what this freezes, so a paused container is left alone.
            let freeze = self.record.status != Status::Paused;
            let suspension = monitor.suspend(self.guest_name(), freeze)?;
            monitor.save(&file, manifest.ram(), manifest.to_vec()?)?;
            let publish = || {
                file.sync_all()?;
                fs::rename(folder.join(PARTIAL), folder.join(SNAPSHOT))?;
                match File::create_new(folder.join(MARKER)) {
                    Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
                    _ => File::open(folder)?.sync_all(),
                }
            };
            publish().context(&what).map(|()| suspension)
        };
        let _suspension = save().inspect_err(|_| drop(fs::remove_file(folder.join(PARTIAL))))?;
        match leave_running {
            true => Ok(()),
            false => self.retire(),
        }
    }

    /// Ends a paused VM that lives on elsewhere. The stand-in gets to write the output that it has.
    pub(crate) fn retire(&self) -> Result<()> {
        end(self.vm()?.monitor)?;
        self.stops_within(super::kill::GRACE);
        Ok(())
    }
}

/// It holds all of the guest's secrets. One that a killed command left is used again.
fn open_partial(folder: &Path) -> std::io::Result<File> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW);
    let file = options.open(folder.join(PARTIAL))?;
    if file.try_lock().is_err() {
        return Err(std::io::Error::other("another is being written there"));
    }
    file.set_len(0)?;
    Ok(file)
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
        let arrival = Arrival {
            manifest: &Manifest::parse(snapshot.label())?,
            snapshot: Some(&snapshot),
            check: &|_| Ok(()),
            fill: &mut |_, monitor, _| monitor.load(),
        };
        self.make(id, bundle, options, Some(arrival))
    }
}
