//! The guest kernels that containers choose from.
//!
//! Each is a directory with its `vmlinux`, its `config`, and an `interface` file whose number says
//! which releases of runxc can boot it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Error, Result};
use runxc_spec::{Settings, check_kernel_name};
use runxc_sys::privileges;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::install;

const INTERFACE: &str = include_str!("../../../xlibos-patches/interface");
const MACHINE_DIR: &str = "/var/lib/runxc/kernels";
const USER_DIR: &str = ".local/share/runxc/kernels";

/// The directories of kernels, in the order in which a name is looked up. New ones go in the first.
pub struct Kernels(Vec<PathBuf>);

pub struct Kernel {
    pub name: String,
    pub folder: PathBuf,
}

impl Kernels {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut dirs = Vec::new();
        match settings.kernel_dir() {
            Some(dir) => dirs.push(dir.into()),
            None => {
                let home = std::env::home_dir().filter(|_| !privileges::is_host_root());
                dirs.extend(home.map(|home| home.join(USER_DIR)));
                dirs.push(MACHINE_DIR.into());
            }
        }
        dirs.push(install::dir()?.join("kernels"));
        Ok(Self(dirs))
    }

    /// Sorted by name, without those that an earlier directory hides.
    pub fn list(&self) -> Vec<Kernel> {
        let entries = self.0.iter().rev().flat_map(fs::read_dir).flatten();
        let named =
            |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, entry.path()));
        let dirs: BTreeMap<_, _> = entries.flatten().filter_map(named).collect();
        let kernels = dirs
            .into_iter()
            .map(|(name, dir)| Kernel { name, folder: dir });
        kernels
            .filter(|kernel| check_kernel_name(&kernel.name).is_ok())
            .collect()
    }

    pub fn find(&self, name: &str) -> Result<Kernel> {
        check_name(name)?;
        let mut dirs = self.0.iter().map(|dir| dir.join(name));
        let missing = || {
            let names: Vec<_> = self.list().into_iter().map(|kernel| kernel.name).collect();
            let others = match names.is_empty() {
                true => String::new(),
                false => format!(", or choose one of {}", names.join(", ")),
            };
            Error::Failed(format!(
                "the kernel {name:?} is not installed: run `runxc kernel build {name}`{others}"
            ))
        };
        Ok(Kernel {
            folder: dirs.find(|dir| dir.is_dir()).ok_or_else(missing)?,
            name: name.to_owned(),
        })
    }

    /// Fails at once if [`install`](Self::install) would, for want of a good name or of rights.
    pub fn check_room(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let dir = &self.0[0];
        let writable = fs::create_dir_all(dir)
            .and_then(|()| Ok(rustix::fs::access(dir, rustix::fs::Access::WRITE_OK)?));
        writable.context(format_args!("cannot put a kernel in {}", dir.display()))
    }

    /// Adds a kernel that was built from this release's series, or replaces one at a stroke.
    pub fn install(&self, name: &str, vmlinux: &Path, config: &Path) -> Result<Kernel> {
        self.check_room(name)?;
        let dir = self.0[0].join(name);
        let partial = self.0[0].join(format!(".{name}.{}", std::process::id()));
        let put = || -> io::Result<()> {
            fs::create_dir_all(&partial)?;
            fs::copy(vmlinux, partial.join("vmlinux"))?;
            fs::copy(config, partial.join("config"))?;
            fs::write(partial.join("interface"), INTERFACE)?;
            for (file, mode) in [
                ("", 0o755),
                ("vmlinux", 0o644),
                ("config", 0o644),
                ("interface", 0o644),
            ] {
                let file = File::open(partial.join(file))?;
                file.set_permissions(fs::Permissions::from_mode(mode))?;
                file.sync_all()?;
            }
            match renameat_with(CWD, &partial, CWD, &dir, RenameFlags::EXCHANGE) {
                Err(Errno::NOENT) => fs::rename(&partial, &dir),
                exchanged => Ok(exchanged?),
            }
        };
        let outcome = put();
        let _ = fs::remove_dir_all(&partial);
        outcome.context(format_args!("cannot write {}", dir.display()))?;
        self.find(name)
    }

    /// Running containers keep the kernel that they booted.
    pub fn remove(&self, name: &str) -> Result<()> {
        let dir = self.find(name)?.folder;
        if self.0.last().map(PathBuf::as_path) == dir.parent() {
            return Err(Error::Failed(format!(
                "the kernel {name:?} was installed with runxc, and goes only with it"
            )));
        }
        fs::remove_dir_all(&dir).context(format_args!("cannot remove {}", dir.display()))
    }
}

fn check_name(name: &str) -> Result<()> {
    check_kernel_name(name).map_err(Error::Failed)
}

impl Kernel {
    /// Opens its `vmlinux`, if this release can boot it.
    pub fn open(&self) -> Result<File> {
        let unusable = |problem: &str| {
            let (name, dir) = (&self.name, self.folder.display());
            Error::Failed(format!(
                "the kernel {name:?} in {dir} {problem}: {}",
                advice(name)
            ))
        };
        let open = |name| match File::open(self.folder.join(name)) {
            // Podman would take the usual words to mean that the container's command is missing.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(unusable(&format!("lacks the file `{name}`")))
            }
            opened => opened.context(format_args!("cannot open the kernel {:?}", self.name)),
        };
        let interface = io::read_to_string(open("interface")?).unwrap_or_default();
        if interface.trim() != INTERFACE.trim() {
            return Err(unusable("was built for another release of runxc"));
        }
        open("vmlinux")
    }

    /// The version of Linux, as its config gives it.
    pub fn linux_version(&self) -> Option<String> {
        let config = fs::read_to_string(self.folder.join("config")).ok()?;
        let heading = config.lines().find(|line| line.starts_with("# Linux/"))?;
        heading.split(' ').nth(2).map(str::to_owned)
    }
}

/// What to do about a kernel that cannot be booted.
pub(crate) fn advice(name: &str) -> String {
    format!("run `runxc kernel build {name}` to build it anew")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message<T>(result: Result<T>) -> String {
        result.err().unwrap().to_string()
    }

    #[test]
    fn a_built_kernel_hides_a_packaged_one_until_it_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let [own, packaged, vmlinux, config] =
            ["own", "packaged", "vmlinux", "config"].map(|name| dir.path().join(name));
        fs::write(&config, "#\n# Linux/x86_64 6.12.9 Kernel Configuration\n").unwrap();
        let install = |kernels: &Kernels, content| {
            fs::write(&vmlinux, content).unwrap();
            kernels.install("default", &vmlinux, &config).unwrap();
        };
        install(&Kernels(vec![packaged.clone()]), "packaged");
        let kernels = Kernels(vec![own.clone(), packaged]);
        let booted =
            || io::read_to_string(kernels.find("default").unwrap().open().unwrap()).unwrap();

        for content in ["first", "second"] {
            install(&kernels, content);
            assert_eq!(booted(), content);
        }
        assert_eq!(fs::read_dir(&own).unwrap().count(), 1);
        let [listed] = &kernels.list()[..] else {
            panic!()
        };
        assert_eq!(listed.folder, own.join("default"));
        assert_eq!(listed.linux_version().unwrap(), "6.12.9");

        fs::write(own.join("default/interface"), "0").unwrap();
        assert!(
            message(listed.open())
                .contains("another release of runxc: run `runxc kernel build default`")
        );
        assert!(
            message(kernels.find("x"))
                .ends_with("`runxc kernel build x`, or choose one of default")
        );
        assert!(message(kernels.remove("..")).contains("is not the name of a kernel"));

        kernels.remove("default").unwrap();
        assert_eq!(booted(), "packaged");
        assert!(message(kernels.remove("default")).contains("was installed with runxc"));
    }
}
