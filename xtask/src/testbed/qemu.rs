//! Starts QEMU and its file servers. They share no named file or socket with another testbed.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::io::dup;

use super::processes::Running;
use super::{Events, KERNEL_OPTIONS, Machine, emulator, image};
use crate::{packages, paths};

pub fn prepare() -> Result<()> {
    packages::require(&[("qemu-system-x86", "qemu-system-x86_64")])?;
    if virtiofsd().is_none() {
        // It came with QEMU until Debian 12.
        packages::require(&[("virtiofsd", "virtiofsd")])?;
    }
    emulator::prepare()
}

fn virtiofsd() -> Option<&'static Path> {
    [
        "/usr/libexec/virtiofsd",
        "/usr/lib/qemu/virtiofsd",
        "/usr/lib/virtiofsd",
    ]
    .into_iter()
    .map(Path::new)
    .find(|path| path.exists())
}

/// Boots the machine. The stream leads to the agent.
pub fn start(machine: &Machine, running: &mut Running) -> Result<UnixStream> {
    let outer = serve(running, Path::new("/"), "always")?;
    let checkout = serve(running, paths::checkout(), "auto")?;
    let (port, agent_end) = UnixStream::pair()?;

    let mut qemu = emulator::command(machine);
    qemu.args(machine.events.iter().flat_map(Events::qemu_options));
    qemu.args([
        "-nodefaults",
        "-no-user-config",
        "-no-reboot",
        "-display",
        "none",
    ]);
    qemu.args([
        "-machine",
        "q35,memory-backend=ram,sata=off,smbus=off",
        "-cpu",
        "max",
    ]);
    let memory = machine.kind.memory.as_deref().unwrap_or("8G");
    qemu.args(["-m", memory, "-object"]);
    qemu.arg(format!(
        "memory-backend-memfd,id=ram,size={memory},share=on"
    ));

    let initramfs = inheritable(image::initramfs(machine)?)?;
    qemu.arg("-kernel").arg(machine.kernel.join("vmlinux"));
    qemu.args([
        "-initrd",
        &format!("/proc/self/fd/{}", initramfs.as_raw_fd()),
    ]);
    qemu.args(["-append", KERNEL_OPTIONS, "-serial", "stdio"]);

    let sockets = [
        ("outer", inheritable(outer)?),
        ("checkout", inheritable(checkout)?),
        ("agent", inheritable(agent_end)?),
    ];
    for (id, socket) in &sockets {
        qemu.args([
            "-chardev",
            &format!("socket,id={id},fd={}", socket.as_raw_fd()),
        ]);
    }
    for device in [
        "vhost-user-fs-pci,chardev=outer,tag=outer",
        "vhost-user-fs-pci,chardev=checkout,tag=checkout",
        "virtio-serial-pci,max_ports=2",
        "virtserialport,chardev=agent,nr=1",
    ] {
        qemu.args(["-device", device]);
    }
    running.spawn(&mut qemu)?;
    Ok(port)
}

/// A copy of a descriptor that stays open across exec.
fn inheritable(fd: impl AsFd) -> Result<OwnedFd> {
    Ok(dup(fd)?)
}

/// Starts a file server for `dir` and returns the connection to it.
fn serve(running: &mut Running, dir: &Path, cache: &str) -> Result<UnixStream> {
    let scratch = tempfile::tempdir_in("/tmp")?;
    let address = scratch.path().join("socket");
    let listener = inheritable(UnixListener::bind(&address)?)?;
    let connection = UnixStream::connect(&address)?;

    let mut server = Command::new(virtiofsd().context("virtiofsd is not installed")?);
    server.arg(format!("--fd={}", listener.as_raw_fd()));
    // A descriptor stands for the path, which may hold commas.
    let dir = inheritable(File::open(dir)?)?;
    server.args(["-o", &format!("source=/proc/self/fd/{}/.", dir.as_raw_fd())]);
    // The default sandbox forks, and the fork would escape the death signal.
    server.args(["-o", &format!("cache={cache},sandbox=chroot,log_level=err")]);
    running.spawn(&mut server)?;
    Ok(connection)
}
