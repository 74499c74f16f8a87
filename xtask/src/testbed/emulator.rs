//! Chooses the QEMU that runs the testbed.
//!
//! Before 8.1 it translates code without locking the page, which widens the race that `cpus`
//! describes. Running both CPUs on one thread is no way out: guests with two vCPUs then hang.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::Machine;
use crate::command::{Run, script_with_debian};
use crate::{files, paths};

const PROGRAM: &str = "qemu-system-x86_64";
const WANTED_VERSION: (u32, u32) = (8, 1);
const UNPACK: &str = include_str!("unpack-qemu.sh");

/// Puts a newer QEMU in the cache if the installed one is too old and one is to be had.
pub fn prepare() -> Result<()> {
    let cache = paths::cache()?;
    let dir = unpacked(&cache);
    if dir.exists() || version(Command::new(PROGRAM))? >= WANTED_VERSION {
        return Ok(());
    }
    let release = files::read_text(Path::new("/etc/os-release")).unwrap_or_default();
    let unpack = |dir: &Path| script_with_debian(UNPACK, &cache).current_dir(dir).run();
    if release.contains("VERSION_CODENAME=bookworm")
        && super::image::make_once(&dir, "unpacking QEMU from Debian's backports", unpack).is_ok()
    {
        return Ok(());
    }
    eprintln!("xtask: this QEMU is older than 8.1, so the testbed may crash now and then");
    Ok(())
}

pub fn program(cache: &Path) -> Command {
    let usr = unpacked(cache).join("usr");
    let mut qemu = Command::new(PROGRAM);
    if usr.exists() {
        qemu = Command::new(usr.join("bin").join(PROGRAM));
        for firmware in ["share/qemu", "share/seabios"] {
            qemu.arg("-L").arg(usr.join(firmware));
        }
    }
    qemu
}

/// The start of a QEMU command line, with its CPUs and their clock.
pub fn command(machine: &Machine) -> Command {
    let mut qemu = program(&machine.cache);
    if machine.count_instructions {
        let cpus = if machine.kind.counts_on_two_cpus {
            "2"
        } else {
            "1"
        };
        qemu.args(["-accel", "tcg", "-icount", "shift=0", "-smp", cpus]);
    } else {
        qemu.args(["-accel", "tcg,thread=multi", "-smp", "2"]);
    }
    qemu
}

fn unpacked(cache: &Path) -> PathBuf {
    cache.join(format!("testbed/qemu-{}", files::cache_key([UNPACK])))
}

pub fn version(mut qemu: Command) -> Result<(u32, u32)> {
    parse_version(&qemu.arg("--version").read()?).context("cannot tell QEMU's version")
}

fn parse_version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_once("version ")?.1.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let version = |text| parse_version(&format!("QEMU emulator version {text}")).unwrap();
        assert!(version("7.2.22 (Debian 1:7.2+dfsg-7)") < WANTED_VERSION);
        assert!(version("10.0.2") > WANTED_VERSION);
    }
}
