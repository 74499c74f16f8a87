use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use runxc_error::{Context, Result, Status};
use runxc_sys::trace;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::group::Group;
use crate::container::Container;

pub(super) const SNAPSHOT: &str = "runxc.snapshot";
const PARTIAL: &str = "runxc.snapshot.partial";
/// Podman takes a checkpoint to be whole if this file of CRIU's is there.
const MARKER: &str = "inventory.img";

impl Container {
    /// Saves the container in a directory, and then removes it unless it is to go on. If that fails,
    /// the container is as before, and so is an earlier snapshot in the directory. A snapshot has a
    /// whole VM, so a container of a pod must go on.
    pub fn checkpoint(&mut self, dir: &Path, leave_running: bool) -> Result<()> {
        self.checkpoint_with(dir, leave_running, leave_running)
    }

    /// The same for all the containers of its VM.
    pub fn checkpoint_pod(&mut self, dir: &Path, leave_running: bool) -> Result<()> {
        self.checkpoint_with(dir, leave_running, true)
    }

    fn checkpoint_with(&mut self, dir: &Path, leave_running: bool, takes_pod: bool) -> Result<()> {
        trace::begin("checkpoint", &self.record.id);
        let group = self.lock_group("checkpoint", &[Status::Running, Status::Paused], takes_pod)?;
        let (first, lock) = group.first();
        first.while_thawed_under(lock, || group.save(dir, leave_running))?;
        // It is saved and has ended, whatever happens here.
        if !leave_running && let Err(error) = group.destroy() {
            log::warn!("the container is saved, but is not yet deleted: {error}");
        }
        Ok(())
    }
}

impl Group {
    fn save(&self, dir: &Path, leave_running: bool) -> Result<()> {
        let sandbox = self.sandbox()?;
        let manifest = self.manifest(&sandbox)?;
        let what = format!("cannot write a snapshot in {}", dir.display());
        let file = open_partial(dir).context(&what)?;
        let save = || {
            let suspended = sandbox.suspend()?;
            self.check_whole()?;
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
