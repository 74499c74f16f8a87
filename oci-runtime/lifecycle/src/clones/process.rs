//! The nursery's own process. It forks the monitors, and cleans up after them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use runxc_vmm::Snapshot;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::{NAME, layers};
use crate::cgroup::{Cgroup, HostLimits, Subtree};
use crate::config::{Plan, Shape};
use crate::error::{Context, Error, Result};
use crate::launch::unshare;
use crate::monitor::{Guest, Hardware, LastWords, Monitor};
use crate::report::complain;
use crate::stand_in::Sources;
use crate::sys::channel::Channel;
use crate::sys::{fork, signals};
use crate::{Kernels, Settings, install};

/// Each but `End` is answered, with a serial number or an error.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Carries the connection that is to hold the VM.
    Fork,
    /// Ends the template's VM. Carries its snapshot, from which every later VM starts.
    Keep,
    End(u64),
    Close,
}

pub struct Process {
    channel: Channel,
    plan: Plan,
    shape: Shape,
    scratch: u64,
    kvm: File,
    /// Until the first VM has taken it.
    kernel: Option<Guest<'static>>,
    snapshot: Option<Snapshot>,
    /// By serial number.
    children: BTreeMap<u64, Child>,
    serial: u64,
    /// Where the children's cgroups go. `None` once it is closed.
    cgroups: Option<Subtree>,
}

struct Child {
    pid: Pid,
    pidfd: OwnedFd,
    cgroup: Cgroup,
}

impl Process {
    pub fn prepare(
        channel: Channel,
        plan: Plan,
        shape: Shape,
        scratch: u64,
        settings: &Settings,
    ) -> Result<Self> {
        Ok(Self {
            kvm: install::kvm()?,
            kernel: Some(Guest::kernel(&shape, &Kernels::new(settings)?)?),
            channel,
            plan,
            shape,
            scratch,
            snapshot: None,
            children: BTreeMap::new(),
            serial: 0,
            cgroups: None,
        })
    }

    /// The life of a forked process.
    pub fn run(mut self) -> u8 {
        let mut keep = vec![self.channel.as_fd(), self.kvm.as_fd()];
        keep.extend(self.kernel.iter().flat_map(Guest::descriptors));
        // SAFETY: this process uses nothing but `self` from here on.
        let isolated = unsafe { fork::keep_only(&keep, Some(rustix::stdio::stderr())) };
        let ready = isolated.context("cannot close inherited descriptors");
        let ready = ready
            .and_then(|()| self.isolate())
            .map_err(|error| error.to_string());
        while let Some((order, fd)) = self.next_order() {
            let answer = match (order, fd, &ready) {
                (Order::End(serial), ..) => {
                    self.children.get(&serial).into_iter().for_each(Child::kill);
                    continue;
                }
                (Order::Close, ..) => {
                    self.clean_up();
                    Ok(())
                }
                (_, _, Err(reason)) => Err(Error::Failed(reason.clone())),
                (Order::Fork, Some(holder), Ok(own_pids)) => self.fork(holder.into(), own_pids),
                (Order::Keep, Some(file), _) => self.keep(file.into()),
                (_, None, _) => Err(Error::Failed("a descriptor did not arrive".into())),
            };
            let answer = answer
                .map(|()| self.serial)
                .map_err(|error| error.to_string());
            // If the caller has gone, there is no next order.
            let _ = self.channel.send(&answer);
        }
        self.clean_up();
        0
    }

    /// The monitors share these namespaces, in which they can make nothing. Returns the PID namespace.
    fn isolate(&mut self) -> Result<File> {
        fork::detach_as(c"runxc:nursery");
        // It must outlive its caller, who may take a signal as word to finish its work.
        signals::block_all();
        self.cgroups = Some(Subtree::make()?);
        unshare(
            UnshareFlags::NEWNS
                | UnshareFlags::NEWNET
                | UnshareFlags::NEWIPC
                | UnshareFlags::NEWUTS,
        )?;
        layers::prepare(&self.plan.rootfs, self.scratch).context("cannot mount the image")?;
        self.plan.rootfs = layers::ROOT.into();
        File::open("/proc/self/ns/pid").context("cannot open the PID namespace")
    }

    /// Reaps monitors meanwhile. None once the caller has gone.
    fn next_order(&mut self) -> Option<(Order, Option<OwnedFd>)> {
        loop {
            let pidfds = self.children.values().map(|child| child.pidfd.as_fd());
            let all = [self.channel.as_fd()].into_iter().chain(pidfds);
            let mut watched: Vec<_> = all
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            poll(&mut watched, None).ok()?;
            let ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
            let mut ended = ready[1..].iter();
            let ended = self
                .children
                .extract_if(.., |_, _| ended.next() == Some(&true));
            ended.for_each(|(_, child)| child.reap());
            if ready[0] {
                return self.channel.receive_with().ok();
            }
        }
    }

    fn keep(&mut self, file: File) -> Result<()> {
        self.end_all();
        self.snapshot = Some(Snapshot::open(file)?.into_resident()?);
        Ok(())
    }

    fn clean_up(&mut self) {
        self.end_all();
        if let Some(Err(error)) = self.cgroups.take().map(|cgroups| cgroups.remove()) {
            complain(error);
        }
    }

    fn end_all(&mut self) {
        self.children.values().for_each(Child::kill);
        std::mem::take(&mut self.children)
            .into_values()
            .for_each(Child::reap);
    }

    fn fork(&mut self, holder: Channel, own_pids: &File) -> Result<()> {
        self.serial += 1;
        let cgroups = self.cgroups.as_ref().ok_or(Error::NotRunning)?;
        let cgroup = cgroups.child(&format!(
            "runxc-clone-{}-{}",
            std::process::id(),
            self.serial
        ));
        let last_words = LastWords::new().context("cannot make a buffer")?;
        let kernel = self.kernel.take();
        let guest = kernel.or(self.snapshot.as_ref().map(Guest::Snapshot));
        let guest = guest.ok_or_else(|| Error::Failed("there is no template".into()))?;
        let mut hardware = Hardware {
            kvm: self.kvm.try_clone().context("cannot copy a descriptor")?,
            small_pages: self.snapshot.is_some(),
            guest,
            kernel_log: None,
            shape: self.shape.clone(),
            tree: None,
        };
        unshare(UnshareFlags::NEWPID)?;
        let forked = fork::fork(|| match self.surround(cgroup.clone()) {
            Ok(tree) => {
                hardware.tree = Some((NAME, tree));
                Monitor::held_by(holder, hardware, last_words).run()
            }
            Err(error) => Monitor::fail(&holder, &error),
        });
        // Only from there can it make another.
        let back = move_into_link_name_space(own_pids.as_fd(), None);
        let pid = forked.context("cannot fork")?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).context("cannot watch a monitor")?;
        self.children
            .insert(self.serial, Child { pid, pidfd, cgroup });
        back.context("cannot return to the PID namespace")
    }

    /// In a new monitor: enters its cgroup, and returns its files.
    fn surround(&self, mut cgroup: Cgroup) -> Result<OwnedFd> {
        let limits = HostLimits {
            resources: &self.plan.resources,
            limits: &self.plan.limits,
            memory: Some(self.shape.host_memory() + self.scratch),
        };
        cgroup.create(0, &limits)?;
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)?;
        let mounted = layers::mount_root(self.snapshot.is_some(), self.scratch);
        mounted.context("cannot lay an overlay on the image")?;
        let mut mounts = self.plan.guest.mounts.clone();
        let tree = Sources::open(&self.plan)?.assemble(&self.plan, &mut mounts)?;
        tree.seal(&self.plan, drop)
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
