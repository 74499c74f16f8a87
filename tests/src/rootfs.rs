//! Root filesystems, made from what is installed: there is no registry to pull from.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Run, checkout, program, scratch};

/// A private, writable root filesystem, removed when dropped.
pub struct Rootfs {
    dir: TempDir,
    shared: Vec<&'static str>,
}

impl Rootfs {
    /// The content of the `busybox` image.
    pub fn busybox() -> Self {
        let dir = scratch();
        Command::new("tar")
            .args(["--extract", "--file"])
            .arg(checkout().join("target/podman/busybox.tar"))
            .arg("--directory")
            .arg(dir.path())
            .run()
            .ok();
        let shared = Vec::new();
        Self { dir, shared }
    }

    /// This machine's own programs: an empty tree in which /usr is to be mounted read-only.
    pub fn system() -> Self {
        let mut shared = vec!["/usr", "/etc/alternatives"];
        shared.retain(|path| Path::new(path).exists());
        let mut rootfs = Self {
            dir: scratch(),
            shared,
        };
        for name in ["etc", "root", "run", "tmp", "var/tmp"] {
            fs::create_dir_all(rootfs.join(name)).unwrap();
        }
        for name in ["tmp", "var/tmp"] {
            fs::set_permissions(rootfs.join(name), fs::Permissions::from_mode(0o1777)).unwrap();
        }
        for path in ["/bin", "/sbin", "/lib", "/lib64"] {
            match fs::read_link(path) {
                Ok(target) => symlink(target, rootfs.join(path)).unwrap(),
                Err(_) => rootfs.shared.push(path),
            }
        }
        for path in ["/etc/passwd", "/etc/group", "/etc/ld.so.cache"] {
            fs::copy(path, rootfs.join(path)).unwrap();
        }
        // Without this, Node.js and initdb read every zone's file in search of the local one.
        symlink("/usr/share/zoneinfo/Etc/UTC", rootfs.join("etc/localtime")).unwrap();
        rootfs.write("/etc/hosts", "127.0.0.1 localhost\n");
        rootfs
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Where the host sees a path of the container.
    pub fn join(&self, path: &str) -> PathBuf {
        self.path().join(path.trim_start_matches('/'))
    }

    /// The host directories that the container needs mounted, read-only, at the same paths.
    pub fn shared(&self) -> &[&'static str] {
        &self.shared
    }

    /// Writes a file and the directories above it.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Copies in a guest program, as /programs/NAME.
    #[track_caller]
    pub fn install(&self, name: &str) {
        let dir = self.join("programs");
        fs::create_dir_all(&dir).unwrap();
        // A file that this process writes is open in other threads' forks, and cannot be executed.
        Command::new("cp").arg(program(name)).arg(dir).run().ok();
    }
}
