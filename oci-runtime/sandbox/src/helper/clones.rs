//! What a template's launcher does beyond a container's: it gives each VM a cgroup and a root, and
//! cleans up after it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use oci_spec::runtime::LinuxResources;
use runxc_error::{Context, Result};
use runxc_monitor::jail::{self, Contents};
use runxc_protocol::Container;
use runxc_spec::{Limits, Rootfs, VmResources};
use runxc_sys::report::complain;
use runxc_sys::{fork, signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::overlay;
use super::spare_jail::SpareJail;
use crate::cgroup::{Budget, Cgroup, HostLimits, Subtree, is_v2};
use crate::namespaces::unshare;
use crate::rootfs::Sources;

/// The container's name in each guest.
pub const CLONE_NAME: &str = "function";
/// How long after a clone's start the next one's place is made, so that the two do not compete.
const LULL: Duration = Duration::from_millis(100);
/// In place of a serial number, for the process that builds a spare jail.
const BUILDER: u64 = u64::MAX;

#[derive(Serialize, Deserialize)]
pub struct CloneSpec {
    pub rootfs: Rootfs,
    pub guest: Container,
    pub resources: LinuxResources,
    /// How many bytes each VM may write to its root.
    pub scratch: u64,
    pub budget: Option<Budget>,
}

pub struct Clones {
    spec: CloneSpec,
    limits: Limits,
    cgroups: Subtree,
    /// The launcher's, which its children cannot see.
    pid: u32,
    /// By serial number.
    children: BTreeMap<u64, Child>,
    /// Each cgroup's limit.
    memory: u64,
    /// Of the last place that was made.
    serial: u64,
    has_template: bool,
    spare: Option<Place>,
    prepare_at: Option<Instant>,
}

/// An empty cgroup for one VM, and perhaps its jail.
pub struct Place {
    pub serial: u64,
    pub cgroup: Cgroup,
    /// As from [`Cgroup::create_empty`].
    pub entrance: Option<File>,
    jail: Option<SpareJail>,
}

struct Child {
    pid: Pid,
    pidfd: OwnedFd,
    cgroup: Cgroup,
}

impl Clones {
    pub fn new(spec: CloneSpec, vm: &VmResources) -> Result<Self> {
        fork::detach_as(c"runxc:nursery");
        // It must outlive its caller, who may take a signal as word to finish its work.
        signals::block_all();
        Ok(Self {
            limits: Limits::parse(&spec.resources)?,
            cgroups: Subtree::make(spec.budget.as_ref())?,
            pid: std::process::id(),
            children: BTreeMap::new(),
            memory: vm.host_memory() + spec.scratch,
            serial: 0,
            has_template: false,
            spare: None,
            prepare_at: None,
            spec,
        })
    }

    /// The monitors share these namespaces, in which they can make nothing.
    pub fn isolate(&mut self) -> Result<()> {
        unshare(
            UnshareFlags::NEWNS
                | UnshareFlags::NEWNET
                | UnshareFlags::NEWIPC
                | UnshareFlags::NEWUTS,
        )?;
        let image = std::mem::replace(&mut self.spec.rootfs.path, overlay::ROOT.into());
        overlay::prepare(&image, self.spec.scratch).context("cannot mount the image")
    }

    /// What the VM with the next serial number is to start in.
    pub fn next_place(&mut self) -> Result<Place> {
        self.prepare_at = Some(Instant::now() + LULL);
        self.spare.take().map_or_else(|| self.new_place(), Ok)
    }

    fn new_place(&mut self) -> Result<Place> {
        self.serial += 1;
        let name = format!("runxc-clone-{}-{}", self.pid, self.serial);
        let cgroup = self.cgroups.child(&name);
        let limits = HostLimits {
            resources: &self.spec.resources,
            limits: &self.limits,
            memory: Some(self.memory),
        };
        let made = cgroup.create_empty(&limits);
        let entrance = made.inspect_err(|_| cgroup.remove().unwrap_or_else(complain))?;
        Ok(Place {
            serial: self.serial,
            cgroup,
            entrance,
            jail: None,
        })
    }

    /// From now on the VMs are clones.
    pub fn keep_template(&mut self) {
        self.has_template = true;
    }

    /// A failure is met again by the next clone, which reports it.
    fn prepare(&mut self) {
        if !self.has_template || self.spare.is_some() || self.children.contains_key(&BUILDER) {
            return;
        }
        let Ok(mut place) = self.new_place() else {
            return;
        };
        let build = || jail::build(CLONE_NAME, self.mount_root().ok()?).ok();
        if let Ok((jail, pid)) = SpareJail::start(&self.spec.rootfs, build)
            && self.watch(BUILDER, pid, Cgroup::default()).is_ok()
        {
            place.jail = Some(jail);
        }
        self.spare = Some(place);
    }

    /// In a new monitor: enters its cgroup, and returns its files.
    pub fn enter(&self, place: Place) -> Result<Contents<'static>> {
        if !is_v2() {
            place.cgroup.add(0)?;
        }
        if let Some(jail) = place.jail.and_then(|jail| jail.take(&self.spec.rootfs)) {
            return Ok(Contents::Built(jail));
        }
        unshare(UnshareFlags::NEWNS)?;
        Ok(Contents::Tree(CLONE_NAME, self.mount_root()?))
    }

    fn mount_root(&self) -> Result<OwnedFd> {
        let (rootfs, mut guest) = (&self.spec.rootfs, self.spec.guest.clone());
        overlay::mount_root(self.has_template, self.spec.scratch)
            .context("cannot lay an overlay on the image")?;
        Sources::open(rootfs, &mut Default::default())?
            .assemble(rootfs, &mut guest)?
            .seal(&guest, drop)
    }

    pub fn watch(&mut self, serial: u64, pid: Pid, cgroup: Cgroup) -> Result<()> {
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).context("cannot watch a monitor")?;
        self.children.insert(serial, Child { pid, pidfd, cgroup });
        Ok(())
    }

    /// Reaps the monitors that end meanwhile, and uses a lull to prepare for the next.
    pub fn wait_until_readable(&mut self, channel: impl AsFd) -> rustix::io::Result<()> {
        loop {
            let pidfds = self.children.values().map(|child| child.pidfd.as_fd());
            let all = [channel.as_fd()].into_iter().chain(pidfds);
            let jail = self.spare.as_ref().and_then(|place| place.jail.as_ref());
            let mut watched: Vec<_> = all
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .chain(jail.map(SpareJail::staleness))
                .collect();
            let left = (self.prepare_at).map(|at| at.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            if poll(&mut watched, left.as_ref())? == 0 {
                self.prepare_at = None;
                self.prepare();
                continue;
            }
            let ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
            let mut others = ready[1..].iter();
            let ended = self
                .children
                .extract_if(.., |_, _| others.next() == Some(&true));
            ended.for_each(|(_, child)| child.reap());
            if let (Some(true), Some(place)) = (others.next(), &mut self.spare) {
                place.jail = None;
            }
            if ready[0] {
                return Ok(());
            }
        }
    }

    pub fn kill(&self, serial: u64) {
        self.children.get(&serial).into_iter().for_each(Child::kill);
    }

    pub fn end_all(&mut self) {
        self.children.values().for_each(Child::kill);
        std::mem::take(&mut self.children)
            .into_values()
            .for_each(Child::reap);
    }

    pub fn close(mut self) {
        self.end_all();
        if let Some(spare) = self.spare {
            spare.cgroup.remove().unwrap_or_else(complain);
        }
        self.cgroups.remove().unwrap_or_else(complain);
    }
}

impl Child {
    fn kill(&self) {
        // It fails only for one that has ended.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    fn reap(self) {
        // How it ended, its holder finds out.
        let _ = fork::wait(self.pid);
        if self.cgroup.has_met_oom_killer() {
            complain("a clone's monitor was killed by the host's OOM killer");
        }
        self.cgroup.remove().unwrap_or_else(complain);
    }
}
