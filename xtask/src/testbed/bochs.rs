//! Starts the Intel testbed. QEMU does not emulate VT-x, and Bochs does.
//!
//! Bochs has no virtio. So files come by 9P, and the agent's port is a TCP connection, both over a
//! tap in a network namespace that holds nothing else.

use std::io;
use std::net::{SocketAddrV4, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::processes::Running;
use super::relay::BOOT_LIMIT;
use super::{KERNEL_OPTIONS, Machine, image};
use crate::command::{Run, script, script_with_debian};
use crate::packages::{self, Need};
use crate::{files, paths};

const NEEDS: &[Need] = &[
    ("bochsbios", "xorriso"),
    ("diod", "diod"),
    ("g++", "g++"),
    ("isolinux", "xorriso"),
    ("make", "make"),
    ("seabios", "xorriso"),
    ("syslinux-common", "xorriso"),
    ("xorriso", "xorriso"),
];
const BUILD: &str = include_str!("build-bochs.sh");
/// About three times what Bochs manages, so that the tests' time limits hold.
const INSTRUCTIONS_PER_MICROSECOND: u64 = 200;
/// init.sh has the same address.
pub const AGENT_PORT: SocketAddrV4 = SocketAddrV4::new(std::net::Ipv4Addr::new(169, 254, 0, 1), 1);
const NINE_P_PORT: u16 = 564;

fn built(cache: &Path) -> PathBuf {
    cache.join(format!("testbed/bochs-{}", files::cache_key([BUILD])))
}

pub fn prepare() -> Result<()> {
    ensure!(
        packages::is_debian(),
        "the Intel testbed is made from Debian's packages"
    );
    packages::require(NEEDS)?;
    let cache = paths::cache()?;
    image::make_once(&built(&cache), "building Bochs", |dir| {
        let mut build = script_with_debian(BUILD, &cache);
        let pace = INSTRUCTIONS_PER_MICROSECOND.to_string();
        build
            .env("INSTRUCTIONS_PER_MICROSECOND", pace)
            .current_dir(dir)
            .run()
    })
}

/// Boots the machine. The stream leads to the agent. The calling thread loses its network.
pub fn start(machine: &Machine, running: &mut Running) -> Result<UnixStream> {
    ensure!(
        !machine.count_instructions,
        "the Intel testbed cannot count instructions"
    );
    let dir = tempfile::tempdir()?;
    let initramfs = &mut std::fs::File::create(dir.path().join("initramfs"))?;
    io::copy(&mut image::initramfs(machine)?, initramfs)?;

    // SAFETY: a new network namespace takes no descriptor from another thread.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("cannot make a network namespace")?;
    let mut prepare = script(include_str!("prepare-bochs.sh"));
    prepare
        .arg(machine.kernel.join("vmlinuz"))
        .arg(KERNEL_OPTIONS);
    prepare.arg(AGENT_PORT.ip().to_string());
    prepare.arg((INSTRUCTIONS_PER_MICROSECOND * 1_000_000).to_string());
    prepare.current_dir(&dir).run()?;

    let files = TcpListener::bind((*AGENT_PORT.ip(), NINE_P_PORT))?;
    let agent = TcpListener::bind(AGENT_PORT)?;
    let mut bochs = Command::new(built(&machine.cache).join("bochs"));
    running.spawn(bochs.args(["-q", "-f", "bochsrc"]).current_dir(&dir))?;

    let start = Instant::now();
    while running.is_whole() && start.elapsed() < BOOT_LIMIT {
        let mut ready = [&files, &agent].map(|socket| PollFd::new(socket, PollFlags::IN));
        poll(&mut ready, Some(&Duration::from_secs(1).try_into()?))?;
        if !ready[0].revents().is_empty() {
            // As a listener, diod would turn away a client whose address has no name.
            let client = rustix::io::dup(accept(&files)?)?;
            let number = client.as_raw_fd().to_string();
            let mut diod = Command::new("/usr/sbin/diod");
            diod.args(["--foreground", "--no-auth", "--no-userdb", "--export", "/"]);
            running.spawn(diod.args([
                "--config-file",
                "/dev/null",
                "-r",
                &number,
                "-w",
                &number,
            ]))?;
        }
        if !ready[1].revents().is_empty() {
            // The relay only reads, writes and sets time limits, as on any socket.
            return Ok(accept(&agent)?.into());
        }
    }
    bail!("it did not boot")
}

fn accept(listener: &TcpListener) -> io::Result<OwnedFd> {
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true).map(|()| stream.into())
}
