//! The testbed's kernel, modules and initramfs.

use std::fs::File;
use std::io::Seek;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Kind, Machine, bochs, qemu};
use crate::command::{Run, script};
use crate::packages::{self, Need};
use crate::{files, paths};

const NEEDS: &[Need] = &[
    ("cpio", "cpio"),
    ("kmod", "depmod"),
    ("lz4", "lz4"),
    ("xz-utils", "xz"),
    ("zstd", "zstd"),
];

const UNPACK: &str = include_str!("unpack-kernel.sh");

/// Installs and unpacks what the testbed needs, and returns its kernel's directory.
pub fn prepare(kind: &Kind) -> Result<PathBuf> {
    packages::require(NEEDS)?;
    let (flavour, modules) = match kind.is_intel {
        true => {
            bochs::prepare()?;
            // The cloud kernel has no driver for a card that Bochs emulates.
            ("amd64", ["overlay", "e1000", "9pnet_fd", "9p"])
        }
        false => {
            qemu::prepare()?;
            (
                "cloud-amd64",
                ["overlay", "virtio_pci", "virtio_console", "virtiofs"],
            )
        }
    };
    let packages = kind
        .kernel_package
        .as_deref()
        .map(with_its_modules)
        .transpose()?;
    let contents = packages
        .iter()
        .flatten()
        .map(|package| files::read(package));
    let contents = contents.collect::<Result<Vec<_>>>()?.concat();
    let key = files::cache_key([UNPACK.as_bytes(), flavour.as_bytes(), &contents]);
    let dir = paths::cache()?.join("testbed").join(key);
    make_once(&dir, "unpacking Debian's kernel", |dir| {
        match &packages {
            Some(packages) => packages
                .iter()
                .enumerate()
                .try_for_each(|(number, package)| {
                    files::copy(package, &dir.join(format!("{number}.deb")), 0o644)
                })?,
            None => download(dir, flavour)?,
        }
        script(UNPACK).args(modules).current_dir(dir).run()
    })?;
    Ok(dir)
}

/// Fills a directory of the testbed's cache, unless it is there.
pub fn make_once(dir: &Path, work: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let _lock = files::lock(&dir.with_file_name("lock"))?;
    if dir.exists() {
        return Ok(());
    }
    eprintln!("xtask: {work} for the testbed");
    let partial = dir.with_file_name("partial");
    files::remove_dir(&partial)?;
    files::create_dir(&partial)?;
    fill(&partial)?;
    Ok(std::fs::rename(partial, dir)?)
}

/// Debian's newer kernels come as two packages, whose files are named alike.
fn with_its_modules(package: &Path) -> Result<Vec<PathBuf>> {
    ensure!(
        package.is_file(),
        "RUNXC_TESTBED_KERNEL_DEB: there is no file {}",
        package.display()
    );
    let name = files::name(package).replace("-unsigned", "");
    let modules = name.strip_prefix("linux-binary-");
    let modules = modules.map(|rest| package.with_file_name(format!("linux-modules-{rest}")));
    Ok([package.to_owned()].into_iter().chain(modules).collect())
}

fn download(dir: &Path, flavour: &str) -> Result<()> {
    let advice = format!(
        "the testbed boots Debian's linux-image-6.12.*-{flavour}-unsigned: \
         download that package and name it in RUNXC_TESTBED_KERNEL_DEB"
    );
    ensure!(packages::is_debian(), advice);
    let mut fetch = script(
        r#"name=$(apt-cache search --names-only '^linux-image-6\.12\.[^-]*-'"$1"'-unsigned$' |
            cut -d' ' -f1 | sort -V | tail -n1)
        [ -n "$name" ]
        apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$name""#,
    );
    fetch.arg(flavour).current_dir(dir);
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
    for module in files::list(&machine.kernel.join("early"))? {
        let place = tree.path().join("modules").join(files::name(&module));
        files::copy(&module, &place, 0o644)?;
    }
    if machine.kind.has_cgroup_v1 {
        files::write(&tree.path().join("cgroup-v1"), b"", 0o644)?;
    }
    let busybox = files::read(&paths::target("podman/busybox/bin/busybox"))?;
    files::write(&tree.path().join("bin/busybox"), &busybox, 0o755)?;
    files::write(&tree.path().join("init"), include_bytes!("init.sh"), 0o755)?;
    files::write(
        &tree.path().join("start"),
        include_bytes!("start.sh"),
        0o755,
    )?;

    let mut archive = tempfile::tempfile()?;
    script("find . | cpio --quiet --create --format newc --owner 0:0")
        .current_dir(tree.path())
        .stdout(archive.try_clone()?)
        .read()?;
    archive.rewind()?;
    Ok(archive)
}
