//! `linux.devices`. The guest has devices of its own. Of the host's it can have only block devices.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::{S_IFBLK, S_IFCHR, S_IFIFO, S_IFMT};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType};
use runxc_error::{Context, Error, Result};
use runxc_protocol::Device;

pub const NO_DEVICES: &str = "a VM cannot use the host's devices, only its block devices and its \
    own kernel's (/dev/fuse, /dev/kmsg, /dev/loop*, /dev/net/tun)";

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

/// A block device of the host.
#[derive(Clone, Debug)]
pub struct Disk {
    /// Its node in the container, with the host's numbers.
    pub node: Device,
    /// The host's node, if the engine has named it.
    pub source: Option<PathBuf>,
    pub is_read_only: bool,
}

/// The nodes of one container.
#[derive(Default)]
pub struct Devices {
    nodes: Vec<Device>,
    pub disks: Vec<Disk>,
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

    pub fn add_listed(&mut self, device: &LinuxDevice, rules: &[LinuxDeviceCgroup]) -> Result<()> {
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
        let field = format!("linux.devices {path}");
        if !self.is_disk(&node) {
            return self.add(node, &field);
        }
        if !allows(rules, &node, 'r') {
            return Err(Error::invalid(
                field,
                "linux.resources.devices does not allow reading it",
            ));
        }
        let (source, is_read_only) = (None, !allows(rules, &node, 'w'));
        self.disks.push(Disk {
            node,
            source,
            is_read_only,
        });
        Ok(())
    }

    /// A rootless engine cannot make nodes, and binds the host's.
    pub fn add_bound(
        &mut self,
        path: &str,
        (source, is_read_only): (&Path, bool),
        field: &str,
    ) -> Result<()> {
        let (mode, numbers) = examine(source).context(format_args!("cannot use {field}"))?;
        let node = node(path, mode, numbers);
        if !self.is_disk(&node) {
            return self.add(node, field);
        }
        let source = Some(source.to_owned());
        self.disks.push(Disk {
            node,
            source,
            is_read_only,
        });
        Ok(())
    }

    /// A loop device under its own name is the guest's. Of a privileged container's devices, only
    /// one under another name than the host's was asked for.
    fn is_disk(&self, node: &Device) -> bool {
        let is_as_on_host =
            || examine(node.path.as_ref()).is_ok_and(|(_, it)| it == (node.major, node.minor));
        node.mode & S_IFMT == S_IFBLK
            && !(node.major == LOOP_MAJOR && node.path.starts_with("/dev/loop"))
            && !(self.is_privileged && is_as_on_host())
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

/// A node's mode and numbers.
fn examine(path: &Path) -> std::io::Result<(u32, (u32, u32))> {
    let node = path.metadata()?;
    Ok((
        node.mode(),
        (
            rustix::fs::major(node.rdev()),
            rustix::fs::minor(node.rdev()),
        ),
    ))
}

/// As in a device cgroup, the last rule that fits decides. Without one, runc denies.
fn allows(rules: &[LinuxDeviceCgroup], disk: &Device, access: char) -> bool {
    let is = |number: Option<i64>, own: u32| number.is_none_or(|it| it < 0 || it == i64::from(own));
    let fits = |rule: &&LinuxDeviceCgroup| {
        matches!(
            rule.typ(),
            None | Some(LinuxDeviceType::A | LinuxDeviceType::B)
        ) && is(rule.major(), disk.major)
            && is(rule.minor(), disk.minor)
            && rule.access().as_ref().is_none_or(|it| it.contains(access))
    };
    rules
        .iter()
        .rfind(fits)
        .is_some_and(LinuxDeviceCgroup::allow)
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
