//! Finds Linux 6.12: a tree or tarball that the user names, Debian's package, or kernel.org's tarball.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::command::Run;
use crate::{KernelBuilder, files};

pub const DEBIAN_PACKAGE: &str = "linux-source-6.12";
pub const DEBIAN_TARBALL: &str = "/usr/src/linux-source-6.12.tar.xz";
const UPSTREAM_URL: &str = "https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-6.12.114.tar.xz";
const UPSTREAM_SHA256: &str = "7a8589912bd7a8adb07fed074283652cf482a35facef8954554654f0154b4af3";

pub enum Source {
    Tree(PathBuf),
    Tarball(PathBuf),
    Upstream,
}

impl Source {
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let Some(path) = named else {
            return Ok(match Path::new(DEBIAN_TARBALL).exists() {
                true => Self::Tarball(DEBIAN_TARBALL.into()),
                false => Self::Upstream,
            });
        };
        let unusable = || format!("cannot use {} as Linux's source", path.display());
        let path = path.canonicalize().with_context(unusable)?;
        if !path.is_dir() {
            return Ok(Self::Tarball(path));
        }
        check_version(&path).with_context(unusable)?;
        Ok(Self::Tree(path))
    }

    /// A name that changes with the source. Sizes and times stand in for a gigabyte of content.
    pub(crate) fn key(&self) -> Result<String> {
        let identity = match self {
            Self::Tree(tree) => {
                let listing = Command::new("find")
                    .args([".", "-name", ".git", "-prune", "-o", "!", "-type", "d"])
                    .args(["-printf", "%p %s %T@\n"])
                    .current_dir(tree)
                    .read()?;
                let mut lines: Vec<_> = listing.lines().collect();
                lines.sort_unstable();
                lines.concat()
            }
            Self::Tarball(path) => {
                let tarball = fs::metadata(path).with_context(|| path.display().to_string())?;
                format!("{} {}", tarball.size(), tarball.mtime())
            }
            Self::Upstream => UPSTREAM_SHA256.to_owned(),
        };
        Ok(files::cache_key([identity]))
    }

    /// The unpacked source. Nothing may write to it.
    pub fn tree(&self, builder: &KernelBuilder) -> Result<PathBuf> {
        if let Self::Tree(tree) = self {
            return Ok(tree.clone());
        }
        let cache = builder.cache.join("linux");
        let tree = cache.join(self.key()?);
        let _lock = files::lock(&cache.join("lock"))?;
        if tree.exists() {
            return Ok(tree);
        }

        (builder.require)(&[("xz-utils", "xz")])?;
        let downloaded = tempfile::NamedTempFile::with_prefix_in("download-", &cache)?;
        let tarball = match self {
            Self::Tarball(path) => path,
            _ => download(builder, downloaded.path()).map(|()| downloaded.path())?,
        };
        crate::say(format_args!("unpacking Linux into {}", tree.display()));
        let partial = cache.join("partial");
        files::remove_dir(&partial)?;
        files::create_dir(&partial)?;
        if let Err(error) = unpack(tarball, &partial) {
            files::remove_dir(&partial)?;
            return Err(error.context(format!(
                "cannot use {} as Linux's source",
                tarball.display()
            )));
        }
        fs::rename(&partial, &tree)?;
        Ok(tree)
    }
}

fn unpack(tarball: &Path, into: &Path) -> Result<()> {
    Command::new("tar")
        .args([
            "--extract",
            "--strip-components=1",
            "--no-same-owner",
            "--file",
        ])
        .arg(tarball)
        .env("XZ_OPT", "--threads=0")
        .current_dir(into)
        .run()?;
    check_version(into)
}

fn download(builder: &KernelBuilder, to: &Path) -> Result<()> {
    (builder.require)(&[("curl", "curl")])?;
    crate::say(format_args!("downloading {UPSTREAM_URL}"));
    Command::new("curl")
        .args(["--fail", "--location", "--progress-bar", "--retry", "3"])
        .args([UPSTREAM_URL, "--output"])
        .arg(to)
        .run()
        .context(
            "cannot download Linux; install Debian's linux-source-6.12, \
             or name a 6.12 tree or tarball in RUNXC_KERNEL_SOURCE",
        )?;
    verify(to, UPSTREAM_SHA256).context(UPSTREAM_URL)
}

fn verify(file: &Path, expected: &str) -> Result<()> {
    let mut hash = Sha256::new();
    std::io::copy(&mut File::open(file)?, &mut hash)?;
    let found = format!("{:x}", hash.finalize());
    ensure!(found == expected, "its SHA-256 is {found}, not {expected}");
    Ok(())
}

fn check_version(tree: &Path) -> Result<()> {
    let makefile = files::read_text(&tree.join("Makefile"))?;
    let value = |name| makefile.lines().find_map(|line| line.strip_prefix(name));
    let (major, minor) = value("VERSION = ")
        .zip(value("PATCHLEVEL = "))
        .context("it is not a Linux source tree")?;
    ensure!(
        (major, minor) == ("6", "12"),
        "it is Linux {major}.{minor}, and the series is for 6.12"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::tests::tree_of;

    #[test]
    fn only_linux_6_12_is_accepted() {
        let check = |makefile| check_version(tree_of(&[("Makefile", makefile)]).path());
        check("VERSION = 6\nPATCHLEVEL = 12\nSUBLEVEL = 3\n").unwrap();
        let error = check("VERSION = 6\nPATCHLEVEL = 1\n").unwrap_err();
        assert!(error.to_string().contains("Linux 6.1,"), "{error}");
        assert!(check("all:\n").is_err());
    }

    #[test]
    fn a_damaged_download_is_refused() {
        let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let dir = tree_of(&[("whole", "abc"), ("cut", "ab")]);
        verify(&dir.path().join("whole"), abc).unwrap();
        assert!(verify(&dir.path().join("cut"), abc).is_err());
    }

    #[test]
    fn an_edit_to_a_named_tree_changes_its_key() {
        let dir = tree_of(&[("a.c", "1"), (".git/index", "1")]);
        let key = || Source::Tree(dir.path().into()).key().unwrap();
        let first = key();
        fs::write(dir.path().join(".git/index"), "22").unwrap();
        assert_eq!(key(), first);
        fs::write(dir.path().join("a.c"), "22").unwrap();
        assert_ne!(key(), first);
    }
}
