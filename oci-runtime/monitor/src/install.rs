//! The installed guest-init, and the host's fitness to run it.

use std::fs::File;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Error, Result};
use runxc_vmm::InitramfsPart;

/// Says why this host cannot run X-Containers, if it cannot.
pub fn check_host() -> Result<()> {
    runxc_vmm::check_host().map_err(Error::flatten)
}

pub fn open_kvm() -> Result<File> {
    runxc_vmm::open_kvm().map_err(Error::flatten)
}

/// For a start, which should not pay for all of [`check_host`].
pub fn checked_kvm() -> Result<File> {
    let kvm = open_kvm()?;
    runxc_vmm::check_kvm_briefly(&kvm).map_err(Error::flatten)?;
    Ok(kvm)
}

#[cfg(feature = "embedded-guest-init")]
const EMBEDDED: &[u8] = include_bytes!(env!("GUEST_INIT"));
#[cfg(not(feature = "embedded-guest-init"))]
const EMBEDDED: &[u8] = &[];

/// The file that holds guest-init, which may be this program.
pub fn guest_init_path() -> Result<PathBuf> {
    match cfg!(feature = "embedded-guest-init") {
        true => program(),
        false => Ok(dir()?.join("guest-init")),
    }
}

/// `None` if it is compiled into this program.
pub fn open_guest_init() -> Result<Option<File>> {
    if cfg!(feature = "embedded-guest-init") {
        return Ok(None);
    }
    let path = guest_init_path()?;
    let shown = path.display();
    match File::open(&path) {
        // Podman would take the usual words to mean that the container's command is missing.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::Failed(format!(
            "guest-init is not installed: {shown} is missing"
        ))),
        opened => opened
            .map(Some)
            .context(format_args!("cannot read {shown}")),
    }
}

/// Takes the result of [`open_guest_init`].
pub fn guest_init(file: Option<File>) -> Result<InitramfsPart> {
    match file {
        Some(file) => InitramfsPart::file(file).context("cannot read guest-init"),
        None => Ok(InitramfsPart::Bytes(EMBEDDED.into())),
    }
}

/// PREFIX/lib/runxc, for the program PREFIX/bin/runxc.
pub fn dir() -> Result<PathBuf> {
    let program = program()?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    Ok(prefix.join("lib/runxc"))
}

fn program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find where runxc is installed")
}
