//! `linux.devices`. The guest has devices of its own, and can reach none of the host's.

use libc::{S_IFBLK, S_IFCHR, S_IFIFO, S_IFMT};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use runxc_error::{Error, Result};
use runxc_protocol::Device;

pub const NO_DEVICES: &str = "a VM cannot use the host's devices, only its own kernel's \
    (/dev/fuse, /dev/kmsg, /dev/loop*, /dev/net/tun)";

/// null, zero, full, random, urandom, tty and ptmx, which every container has.
const UNIVERSAL: [(u32, u32); 7] = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)];

/// The other character devices that have the same numbers in any kernel, with their usual modes.
const PROVIDED: [(&str, (u32, u32), u32); 4] = [
    ("/dev/fuse", (10, 229), 0o666),
    ("/dev/kmsg", (1, 11), 0o644),
    ("/dev/loop-control", (10, 237), 0o660),
    ("/dev/net/tun", (10, 200), 0o666),
];

const LOOP_MAJOR: u32 = 7;
/// As many as a host makes in advance.
const LOOP_NODES: u32 = 8;

/// The nodes of one container.
#[derive(Default)]
pub struct Devices {
    nodes: Vec<Device>,
    /// An engine lists all of the host's devices for such a container, which did not ask for them.
    pub is_privileged: bool,
    left_out: usize,
}

impl Devices {
    pub fn new(is_privileged: bool) -> Self {
        Self {
            is_privileged,
            ..Self::default()
        }
    }

    pub fn add_listed(&mut self, device: &LinuxDevice) -> Result<()> {
        let path = device.path().to_string_lossy();
        let number = |value: i64| u32::try_from(value).unwrap_or(u32::MAX);
        let numbers = (number(device.major()), number(device.minor()));
        let (kind, numbers) = match device.typ() {
            LinuxDeviceType::P => (S_IFIFO, (0, 0)),
            LinuxDeviceType::C | LinuxDeviceType::U => (S_IFCHR, numbers),
            LinuxDeviceType::B => (S_IFBLK, numbers),
            LinuxDeviceType::A => (0, numbers),
        };
        let mode = kind | device.file_mode().unwrap_or(0o666) & 0o7777;
        let node = Device {
            uid: device.uid().unwrap_or(0),
            gid: device.gid().unwrap_or(0),
            ..node(&path, mode, numbers)
        };
        self.add(node, &format!("linux.devices {path}"))
    }

    /// A rootless engine cannot make nodes, and binds the host's.
    pub fn add_bound(&mut self, path: &str, mode: u32, device: u64, field: &str) -> Result<()> {
        let numbers = (rustix::fs::major(device), rustix::fs::minor(device));
        self.add(node(path, mode, numbers), field)
    }

    fn add(&mut self, node: Device, field: &str) -> Result<()> {
        let numbers = (node.major, node.minor);
        let is_provided = match node.mode & S_IFMT {
            S_IFCHR => UNIVERSAL.contains(&numbers) || PROVIDED.iter().any(|it| it.1 == numbers),
            S_IFBLK => node.major == LOOP_MAJOR,
            kind => kind == S_IFIFO,
        };
        match (is_provided, self.is_privileged) {
            (true, _) => self.nodes.push(node),
            (false, true) => self.left_out += 1,
            (false, false) => return Err(Error::refused(field, NO_DEVICES)),
        }
        Ok(())
    }

    pub fn into_nodes(mut self) -> Vec<Device> {
        if self.left_out > 0 {
            log::warn!(
                "a privileged container has the VM's own devices; {} of the host's are left out",
                self.left_out
            );
        }
        if self.is_privileged {
            let character = |(path, numbers, mode)| node(path, S_IFCHR | mode, numbers);
            let block = |n| node(&format!("/dev/loop{n}"), S_IFBLK | 0o660, (LOOP_MAJOR, n));
            self.nodes.extend(PROVIDED.map(character));
            self.nodes.extend((0..LOOP_NODES).map(block));
        }
        self.nodes
    }
}

fn node(path: &str, mode: u32, (major, minor): (u32, u32)) -> Device {
    Device {
        path: path.to_owned(),
        mode,
        major,
        minor,
        uid: 0,
        gid: 0,
    }
}
