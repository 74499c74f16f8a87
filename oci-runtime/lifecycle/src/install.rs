//! The installed guest kernels and guest-init, and the host's fitness to run them.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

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

pub fn kernel(name: &str) -> Result<File> {
    let path = folder()?.join("kernels").join(name).join("vmlinux");
    open(&path, &format!("the kernel {name:?}"))
}

pub fn guest_init() -> Result<File> {
    open(&folder()?.join("guest-init"), "guest-init")
}

/// PREFIX/lib/runxc, for the program PREFIX/bin/runxc.
fn folder() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find where runxc is installed")?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    Ok(prefix.join("lib/runxc"))
}

fn open(path: &Path, what: &str) -> Result<File> {
    let shown = path.display();
    match File::open(path) {
        // Podman would take the usual words to mean that the container's command is missing.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::Failed(format!(
            "{what} is not installed: {shown} is missing"
        ))),
        opened => opened.context(format_args!("cannot open {shown}")),
    }
}
