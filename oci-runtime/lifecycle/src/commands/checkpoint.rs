use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use runxc_error::{Context, Result, Status};
use runxc_sandbox::{Manifest, Sandbox};
use runxc_spec::{Plan, Settings};
use runxc_sys::trace;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::kill::GRACE;
use crate::container::Container;

pub(super) const SNAPSHOT: &str = "runxc.snapshot";
const PARTIAL: &str = "runxc.snapshot.partial";
/// Podman takes a checkpoint to be whole if this file of CRIU's is there.
const MARKER: &str = "inventory.img";

impl Container {
    /// Saves the container in a directory, and then removes it unless it is to go on. If that fails,
    /// the container is as before, and so is an earlier snapshot in the directory.
    pub fn checkpoint(&mut self, dir: &Path, leave_running: bool) -> Result<()> {
        trace::begin("checkpoint", &self.record.id);
        let lock = self.lock_for("checkpoint", &[Status::Running, Status::Paused])?;
        self.while_thawed_under(&lock, || self.save(dir, leave_running))?;
        // It is saved and has ended, whatever happens here.
        if !leave_running && let Err(error) = self.destroy(&lock) {
            log::warn!("the container is saved, but is not yet deleted: {error}");
        }
        Ok(())
    }

    fn save(&self, dir: &Path, leave_running: bool) -> Result<()> {
        let sandbox = self.sandbox()?;
        let manifest = self.manifest(&sandbox)?;
        let what = format!("cannot write a snapshot in {}", dir.display());
        let file = open_partial(dir).context(&what)?;
        let save = || {
            let suspended = sandbox.suspend()?;
            suspended.note_mapped_files()?;
            suspended.save(&file, manifest.to_vec()?)?;
            publish(&file, dir).context(&what)?;
            trace::step("snapshot on disk");
            Ok(suspended)
        };
        let saved: Result<_> = save();
        // After a success it is the earlier snapshot, if there was one.
        let _ = fs::remove_file(dir.join(PARTIAL));
        let _paused = saved?;
        match leave_running {
            true => Ok(()),
            false => self.retire(&sandbox),
        }
    }

    pub(super) fn manifest(&self, sandbox: &Sandbox) -> Result<Manifest> {
        let volumes = match &self.record.volumes {
            Some(places) => places.clone(),
            None => self.plan()?.volume_places(),
        };
        sandbox.manifest(
            self.record.stdio.clone(),
            volumes,
            self.record.updates.clone(),
        )
    }

    /// The plan that it was created from. This looks at each volume, and so may wait for one.
    pub(super) fn plan(&self) -> Result<Plan> {
        Plan::new(
            self.dir.config()?,
            &self.record.bundle,
            &Settings::default(),
        )
    }

    /// Ends a paused VM that lives on elsewhere. The proxy gets to write the output that it has.
    pub(super) fn retire(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.retire(GRACE)?;
        self.stops_within(GRACE);
        trace::step("VM ended");
        Ok(())
    }
}

/// Gives the partial file its name. After a failure, an earlier snapshot has that name again.
fn publish(file: &File, dir: &Path) -> std::io::Result<()> {
    let (partial, snapshot) = (dir.join(PARTIAL), dir.join(SNAPSHOT));
    let exchange = || renameat_with(CWD, &partial, CWD, &snapshot, RenameFlags::EXCHANGE);
    file.sync_all()?;
    // It fails if there is no earlier one, and on a few file systems.
    let was_exchanged = exchange().is_ok();
    if !was_exchanged {
        fs::rename(&partial, &snapshot)?;
    }
    let finished = match File::create_new(dir.join(MARKER)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(dir).and_then(|dir| dir.sync_all()),
    };
    if finished.is_err() && was_exchanged {
        exchange()?;
    }
    finished
}

/// It holds all of the guest's secrets.
fn open_partial(dir: &Path) -> std::io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let (path, mut options) = (dir.join(PARTIAL), File::options());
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
