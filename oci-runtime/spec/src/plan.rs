//! Checks a whole configuration before anything is made.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oci_spec::runtime::{
    Hooks, Linux, LinuxPersonalityDomain, LinuxResources, LinuxSeccomp, Mount,
};
use runxc_error::{Context, Error, Result};
use runxc_protocol as protocol;
use runxc_sys::mount::Depth;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use crate::annotations::Annotations;
use crate::devices::{Devices, Disk};
use crate::mounts::Mounts;
use crate::{HostMount, Limits, Namespaces, ProcessSpec, Settings, Spec, items};

const PER_LINUX32: u32 = 8;

/// The host's side of a container's files.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rootfs {
    pub path: PathBuf,
    /// One for each of the guest's mounts.
    pub mounts: Vec<HostMount>,
}

pub struct Plan {
    pub rootfs: Rootfs,
    pub disks: Vec<Disk>,
    pub namespaces: Namespaces,
    pub cgroups_path: Option<PathBuf>,
    pub resources: LinuxResources,
    pub limits: Limits,
    /// Those of the Kubernetes pod that it starts.
    pub pod: Option<Limits>,
    pub options: Annotations,
    pub annotations: BTreeMap<String, String>,
    pub hooks: Hooks,
    pub process: ProcessSpec,
    pub seccomp: Option<LinuxSeccomp>,
    /// Still without what depends on the VM: its name, namespaces, filter and descriptors.
    pub guest: protocol::Container,
}

impl Plan {
    /// Each volume's place in the container, and its source.
    pub fn volumes(&self) -> impl Iterator<Item = (&str, &Path)> {
        let all = self.rootfs.mounts.iter().zip(&self.guest.mounts);
        all.filter_map(|(step, mount)| match step {
            HostMount::Volume { source, .. } => Some((&*mount.destination, &**source)),
            _ => None,
        })
    }

    /// One that the spec lacks.
    pub fn add_read_only_volume(&mut self, source: PathBuf, place: &str) {
        let mount = protocol::Mount {
            destination: place.into(),
            source: protocol::MountSource::Volume,
            options: vec!["bind".into(), "ro".into()],
        };
        // Before a private root, which the host has no part in.
        self.guest.mounts.insert(self.rootfs.mounts.len(), mount);
        self.rootfs.mounts.push(HostMount::Volume {
            source,
            depth: Depth::Top,
            read_only: Some(Depth::Top),
            follows_host: false,
            id_map: None,
        });
    }

    pub fn volume_places(&self) -> Vec<String> {
        self.volumes().map(|(place, _)| place.into()).collect()
    }

    fn writable_volumes(&self) -> impl Iterator<Item = &Path> {
        self.rootfs.mounts.iter().filter_map(|step| match step {
            HostMount::Volume {
                source,
                read_only: None,
                ..
            } => Some(&**source),
            _ => None,
        })
    }

    fn volumes_with_writable_submounts(&self) -> impl Iterator<Item = &Path> {
        self.rootfs.mounts.iter().filter_map(|step| match step {
            HostMount::Volume {
                source,
                depth: Depth::Recursive,
                read_only: None | Some(Depth::Top),
                ..
            } => Some(&**source),
            _ => None,
        })
    }

    pub fn has_writable_volume(&self) -> bool {
        self.writable_volumes().next().is_some()
    }

    /// Whether it can make files on a tmpfs of the host. Single files do not count, because
    /// engines bind /etc/hosts from one into every container.
    pub fn writes_to_host_memory(&self) -> bool {
        let is_private = matches!(self.options.private_root(), Ok(Some(_)));
        let root = (!is_private && !self.guest.read_only_root).then_some(&*self.rootfs.path);
        let mut all = self.writable_volumes().chain(root);
        let finder = runxc_sys::tmpfs::Finder::default();
        all.any(|place| place.is_dir() && finder.is_in_memory(place))
            || (self.volumes_with_writable_submounts()).any(|place| finder.has_one_below(place))
    }

    /// Whether its VM may get a block device: its own, or that of a later container of its pod.
    pub fn takes_disks(&self) -> bool {
        !self.disks.is_empty() || self.pod.is_some() || crate::cri_o::is_infra(&self.annotations)
    }

    /// Then its IPC and UTS namespaces exist on the host, but have no process yet.
    pub fn starts_cri_o_pod(&self) -> bool {
        crate::cri_o::starts_pod(&self.annotations, &self.namespaces)
    }

    /// Makes it the plan of a Kubernetes pod's first container.
    pub fn size_for_pod(&mut self) -> Result<()> {
        self.pod = Some(Limits::of_pod(&self.annotations)?);
        Ok(())
    }

    /// Whether it may send from addresses that are not its own.
    pub fn may_spoof(&self) -> bool {
        let raw = CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN;
        // A pod's first container sends nothing, so the others decide.
        self.pod.is_none() && self.guest.process.capabilities.bounding & raw.bits() != 0
    }

    pub fn new(spec: Spec, bundle: &Path, settings: &Settings) -> Result<Self> {
        let missing = |field| Error::invalid(field, "it is missing");
        if !spec.oci_version.starts_with("1.") {
            let problem = format!("{:?} is not a version 1.x", spec.oci_version);
            return Err(Error::invalid("ociVersion", problem));
        }
        let annotations = spec.annotations.unwrap_or_default();
        let options = Annotations::parse(&annotations, settings)?;
        let root = spec.root.filter(|root| !root.path().as_os_str().is_empty());
        let root = root.ok_or(missing("root.path"))?;
        let process = spec.process.ok_or(missing("process"))?;
        let linux = spec.linux.ok_or(missing("linux"))?;
        let hooks = spec.hooks.unwrap_or_default();
        crate::hooks::check(&hooks)?;
        refuse_host_features(&linux)?;
        let namespaces = Namespaces::parse(&linux)?;
        let resources = linux.resources().clone().unwrap_or_default();
        let limits = Limits::parse(&resources)?;

        let rootfs = bundle.join(root.path());
        let what = format!("cannot use root.path {}", rootfs.display());
        let rootfs = rootfs.canonicalize().context(what)?;
        if !rootfs.is_dir() {
            return Err(Error::invalid("root.path", "it is not a directory"));
        }
        let first = process.for_guest()?;
        let devices = Devices::new(is_privileged(&first, &linux, items(&spec.mounts)));
        let mut mounts = Mounts::split(items(&spec.mounts), &linux, bundle, devices)?;
        if options.wants_synchronous_volumes() {
            mounts.make_volumes_synchronous();
        }
        mounts.guest.extend(options.private_root()?);
        for device in items(linux.devices()) {
            mounts
                .devices
                .add_listed(device, items(resources.devices()))?;
        }
        let disks = std::mem::take(&mut mounts.devices.disks);
        let mut sysctls: Vec<_> = linux.sysctl().clone().into_iter().flatten().collect();
        sysctls.sort();
        sysctls.extend(options.sysctls.iter().cloned());

        let guest = protocol::Container {
            read_only_root: root.readonly().unwrap_or(false),
            root_propagation: root_propagation(&linux)?,
            mounts: mounts.guest,
            devices: mounts.devices.into_nodes(),
            masked_paths: [items(linux.masked_paths()), &mounts.masked].concat(),
            read_only_paths: items(linux.readonly_paths()).to_vec(),
            hostname: spec.hostname.filter(|name| !name.is_empty()),
            domainname: spec.domainname.filter(|name| !name.is_empty()),
            sysctls,
            personality: linux.personality().as_ref().map(|personality| {
                match personality.domain() {
                    LinuxPersonalityDomain::PerLinux => 0,
                    LinuxPersonalityDomain::PerLinux32 => PER_LINUX32,
                }
            }),
            process: first,
            ..Default::default()
        };
        Ok(Self {
            rootfs: Rootfs {
                path: rootfs,
                mounts: mounts.host,
            },
            disks,
            namespaces,
            cgroups_path: linux
                .cgroups_path()
                .clone()
                .filter(|path| !path.as_os_str().is_empty()),
            resources,
            limits,
            pod: None,
            options,
            annotations,
            hooks,
            process,
            seccomp: linux.seccomp().clone(),
            guest,
        })
    }
}

/// A spec has no word for it. These are what every engine's `--privileged` does, and no other flag.
fn is_privileged(process: &protocol::Process, linux: &Linux, mounts: &[Mount]) -> bool {
    let is_writable_sys = |mount: &Mount| {
        mount.destination() == Path::new("/sys") && !items(mount.options()).contains(&"ro".into())
    };
    process.capabilities.bounding & CapabilitySet::SYS_ADMIN.bits() != 0
        && !items(linux.masked_paths()).contains(&"/proc/kcore".into())
        && mounts.iter().any(is_writable_sys)
}

fn root_propagation(linux: &Linux) -> Result<Option<String>> {
    let value = linux
        .rootfs_propagation()
        .clone()
        .filter(|value| !value.is_empty());
    match value
        .as_deref()
        .map(|value| value.strip_prefix('r').unwrap_or(value))
    {
        None | Some("private" | "slave" | "shared" | "unbindable") => Ok(value),
        Some(_) => Err(Error::invalid(
            "linux.rootfsPropagation",
            "it is no kind of propagation",
        )),
    }
}

fn refuse_host_features(linux: &Linux) -> Result<()> {
    let features = [
        (
            "intelRdt",
            linux.intel_rdt().is_some(),
            "runxc does not manage resctrl groups",
        ),
        (
            "memoryPolicy",
            linux.memory_policy().is_some(),
            "the guest has one memory node",
        ),
        (
            "timeOffsets",
            linux.time_offsets().iter().flatten().next().is_some(),
            "the guest's clocks start with its VM",
        ),
        (
            "netDevices",
            linux.net_devices().iter().flatten().next().is_some(),
            "move the interface into the container's network namespace instead",
        ),
    ];
    match features.into_iter().find(|(_, present, _)| *present) {
        Some((name, _, reason)) => Err(Error::refused(format!("linux.{name}"), reason)),
        None => Ok(()),
    }
}
