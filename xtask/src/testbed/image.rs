//! The testbed's kernel, modules and initramfs.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Machine, emulator, qemu};
use crate::command::{Run, script};
use crate::packages::{self, Need};
use crate::{files, paths};

const NEEDS: &[Need] = &[
    ("cpio", "cpio"),
    ("kmod", "depmod"),
    ("qemu-system-x86", "qemu-system-x86_64"),
    ("xz-utils", "xz"),
    ("zstd", "zstd"),
];

const UNPACK: &str = include_str!("unpack-kernel.sh");

/// Installs and unpacks what the testbed needs, and returns its kernel's directory.
pub fn prepare() -> Result<PathBuf> {
    packages::require(NEEDS)?;
    if qemu::virtiofsd().is_none() {
        // It came with QEMU until Debian 12.
        packages::require(&[("virtiofsd", "virtiofsd")])?;
    }
    emulator::prepare()?;
    let package = paths::from_env("RUNXC_TESTBED_KERNEL_DEB");
    let package_bytes = package.as_deref().map(files::read).transpose()?;
    let key = files::cache_key([UNPACK.as_bytes(), &package_bytes.unwrap_or_default()]);
    let cache = paths::cache()?.join("testbed");
    let dir = cache.join(key);
    let _lock = files::lock(&cache.join("lock"))?;
    if dir.exists() {
        return Ok(dir);
    }

    eprintln!("xtask: unpacking Debian's cloud kernel for the testbed");
    let partial = cache.join("partial");
    files::remove_dir(&partial)?;
    files::create_dir(&partial)?;
    match package {
        Some(package) => drop(std::fs::copy(package, partial.join("kernel.deb"))?),
        None => download(&partial)?,
    }
    script(UNPACK).current_dir(&partial).run()?;
    std::fs::rename(&partial, &dir)?;
    Ok(dir)
}

fn download(dir: &Path) -> Result<()> {
    let advice = "the testbed boots Debian's linux-image-6.12.*-cloud-amd64-unsigned: \
                  download that package and name it in RUNXC_TESTBED_KERNEL_DEB";
    ensure!(packages::is_debian(), advice);
    let mut fetch = script(
        r#"name=$(apt-cache search --names-only '^linux-image-6\.12\.[^-]*-cloud-amd64-unsigned$' |
            cut -d' ' -f1 | sort -V | tail -n1)
        [ -n "$name" ]
        apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$name""#,
    );
    fetch.current_dir(dir);
    fetch
        .run()
        .or_else(|_| packages::update_lists().and_then(|()| fetch.run()))
        .context(advice)
}

/// Makes the initramfs for one boot: busybox, `init.sh` and the paths that it needs.
pub fn initramfs(machine: &Machine) -> Result<File> {
    let tree = tempfile::tempdir()?;
    let agent = std::env::current_exe()?;
    for (name, path) in [
        ("agent", agent.as_path()),
        ("cache", &machine.cache),
        ("checkout", paths::checkout()),
        ("kernel", &machine.kernel),
    ] {
        files::write(
            &tree.path().join("paths").join(name),
            path.as_os_str().as_bytes(),
            0o644,
        )?;
    }
    let busybox = files::read(&paths::target("podman/busybox/bin/busybox"))?;
    files::write(&tree.path().join("bin/busybox"), &busybox, 0o755)?;
    files::write(&tree.path().join("init"), include_bytes!("init.sh"), 0o755)?;
    files::write(
        &tree.path().join("start"),
        include_bytes!("start.sh"),
        0o755,
    )?;

    let archive = tempfile::tempfile()?;
    script("find . | cpio --quiet --create --format newc --owner 0:0")
        .current_dir(tree.path())
        .stdout(archive.try_clone()?)
        .read()?;
    Ok(archive)
}
