//! What a template's launcher does beyond a container's: it gives each VM a cgroup and a root, and
//! cleans up after it.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use oci_spec::runtime::LinuxResources;
use runxc_error::{Context, Result};
use runxc_protocol::Container;
use runxc_spec::{Limits, Rootfs, VmResources};
use runxc_sys::report::complain;
use runxc_sys::{fork, signals};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::overlay;
use crate::cgroup::{Budget, Cgroup, HostLimits, Subtree};
use crate::namespaces::unshare;
use crate::rootfs::Sources;

/// The container's name in each guest.
pub const CLONE_NAME: &str = "function";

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
    monitors: BTreeMap<u64, Child>,
}

struct Child {
    pid: Pid,
    pidfd: OwnedFd,
    cgroup: Cgroup,
}

impl Clones {
    pub fn new(spec: CloneSpec) -> Result<Self> {
        fork::detach_as(c"runxc:nursery");
        // It must outlive its caller, who may take a signal as word to finish its work.
        signals::block_all();
        Ok(Self {
            limits: Limits::parse(&spec.resources)?,
            cgroups: Subtree::make(spec.budget.as_ref())?,
            pid: std::process::id(),
            monitors: BTreeMap::new(),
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

    fn cgroup(&self, serial: u64) -> Cgroup {
        self.cgroups
            .child(&format!("runxc-clone-{}-{serial}", self.pid))
    }

    /// In a new monitor: enters its cgroup, and returns its files.
    pub fn enter(&self, serial: u64, vm: &VmResources, is_clone: bool) -> Result<OwnedFd> {
        let CloneSpec {
            rootfs,
            guest,
            resources,
            scratch,
            ..
        } = &self.spec;
        let limits = HostLimits {
            resources,
            limits: &self.limits,
            memory: Some(vm.host_memory() + scratch),
        };
        self.cgroup(serial).create(0, &limits)?;
        overlay::mount_root(is_clone, *scratch).context("cannot lay an overlay on the image")?;
        let mut guest = guest.clone();
        Sources::open(rootfs, &mut Default::default())?
            .assemble(rootfs, &mut guest)?
            .seal(&guest, drop)
    }

    pub fn watch(&mut self, serial: u64, pid: Pid) -> Result<()> {
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).context("cannot watch a monitor")?;
        let cgroup = self.cgroup(serial);
        self.monitors.insert(serial, Child { pid, pidfd, cgroup });
        Ok(())
    }

    pub fn reap_until_readable(&mut self, channel: impl AsFd) -> rustix::io::Result<()> {
        loop {
            let pidfds = self.monitors.values().map(|child| child.pidfd.as_fd());
            let all = [channel.as_fd()].into_iter().chain(pidfds);
            let mut watched: Vec<_> = all
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            poll(&mut watched, None)?;
            let ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
            let mut ended = ready[1..].iter();
            let ended = self
                .monitors
                .extract_if(.., |_, _| ended.next() == Some(&true));
            ended.for_each(|(_, child)| child.reap());
            if ready[0] {
                return Ok(());
            }
        }
    }

    pub fn kill(&self, serial: u64) {
        self.monitors.get(&serial).into_iter().for_each(Child::kill);
    }

    pub fn end_all(&mut self) {
        self.monitors.values().for_each(Child::kill);
        std::mem::take(&mut self.monitors)
            .into_values()
            .for_each(Child::reap);
    }

    pub fn close(mut self) {
        self.end_all();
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
