use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use runxc_error::{Context, Error, Result};
use runxc_sandbox::Manifest;
use runxc_sys::trace;
use runxc_vmm::Snapshot;

use super::checkpoint::SNAPSHOT;
use crate::builder::{ContainerBuilder, Options};
use crate::container::{Container, Runtime};

impl Runtime {
    /// Short for [`ContainerBuilder::restore`].
    pub fn restore(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        dir: &Path,
    ) -> Result<Container> {
        self.builder(id, bundle).options(options).restore(dir)
    }
}

impl ContainerBuilder<'_> {
    /// Starts a container from the snapshot in `dir`, on the files and network of the bundle. All
    /// that start from one snapshot share its memory until they change it.
    pub fn restore(self, dir: &Path) -> Result<Container> {
        trace::begin("restore", self.id);
        let path = dir.join(SNAPSHOT);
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
        let arrival = self.prepare(&Manifest::parse(snapshot.label())?, Some(&snapshot))?;
        arrival.fill_and_run(|sandbox| sandbox.load().map(|()| trace::step("snapshot loaded")))
    }
}
