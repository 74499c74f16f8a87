//! Starts QEMU and its file servers. They share no named file or socket with another testbed.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::io::dup;

use super::{Machine, emulator, image};
use crate::command::Run;
use crate::paths;

/// The testbed's processes. They end when this is dropped, or when the thread that made it ends.
pub struct Running {
    children: Vec<Child>,
    /// The console, and the messages of QEMU and virtiofsd.
    log: File,
}

pub fn virtiofsd() -> Option<&'static Path> {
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
pub fn start(machine: &Machine) -> Result<(Running, UnixStream)> {
    let mut running = Running {
        children: Vec::new(),
        log: tempfile::tempfile()?,
    };
    let outer = running.serve(Path::new("/"), "always")?;
    let checkout = running.serve(paths::checkout(), "auto")?;
    let (port, agent_end) = UnixStream::pair()?;

    let mut qemu = emulator::command(&machine.cache, machine.count_instructions);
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
    let memory = &machine.memory;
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
    // The timer check and the watchdogs misfire when the emulator waits for a busy CPU.
    let options = "console=ttyS0 quiet panic=-1 maxcpus=1 no_timer_check nowatchdog tsc=reliable cryptomgr.notests";
    qemu.args(["-append", options, "-serial", "stdio"]);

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
    Ok((running, port))
}

/// A copy of a descriptor that stays open across exec.
fn inheritable(fd: impl AsFd) -> Result<OwnedFd> {
    Ok(dup(fd)?)
}

impl Running {
    /// Starts a file server for `dir` and returns the connection to it.
    fn serve(&mut self, dir: &Path, cache: &str) -> Result<UnixStream> {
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
        self.spawn(&mut server)?;
        Ok(connection)
    }

    fn spawn(&mut self, command: &mut Command) -> Result<()> {
        let child = command
            .stdin(Stdio::null())
            .stdout(self.log.try_clone()?)
            .stderr(self.log.try_clone()?)
            .process_group(0)
            .die_with_parent()
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        self.children.push(child);
        Ok(())
    }

    /// Stops the machine and returns its log.
    pub fn log(&mut self) -> String {
        self.stop();
        let mut bytes = Vec::new();
        if let Err(error) = self
            .log
            .rewind()
            .and_then(|()| self.log.read_to_end(&mut bytes))
        {
            return format!("(unreadable: {error})");
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn stop(&mut self) {
        for mut child in self.children.drain(..).rev() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}
