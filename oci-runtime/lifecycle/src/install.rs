//! The installed guest-init, and the host's fitness to run it.

use std::fs::File;
use std::path::{Path, PathBuf};

use runxc_vmm::Piece;

use crate::error::{Context, Error, Result};

/// Says why this host cannot run X-Containers, if it cannot.
pub fn check_host() -> Result<()> {
    kvm().map(drop)
}

pub fn kvm() -> Result<File> {
    let kvm = runxc_vmm::open_kvm().map_err(Error::flatten)?;
    runxc_vmm::check_kvm(&kvm).map_err(Error::flatten)?;
    Ok(kvm)
}

#[cfg(feature = "embedded-guest-init")]
pub fn guest_init() -> Result<Piece> {
    Ok(Piece::Bytes(include_bytes!(env!("GUEST_INIT")).into()))
}

#[cfg(not(feature = "embedded-guest-init"))]
pub fn guest_init() -> Result<Piece> {
    let path = folder()?.join("guest-init");
    let shown = path.display();
    match File::open(&path).and_then(Piece::file) {
        // Podman would take the usual words to mean that the container's command is missing.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::Failed(format!(
            "guest-init is not installed: {shown} is missing"
        ))),
        opened => opened.context(format_args!("cannot read {shown}")),
    }
}

/// PREFIX/lib/runxc, for the program PREFIX/bin/runxc.
pub fn folder() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find where runxc is installed")?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    Ok(prefix.join("lib/runxc"))
}
