//! virtio-fs: a directory of the host, served in process, over FUSE or X-LibOS's own protocol.

mod attributes;
mod coherence;
mod creator;
mod freshness;
mod host;
mod jobs;
mod lock_port;
mod locks;
mod mounts;
mod muting;
mod nodes;
mod pacing;
mod quota;
mod request_port;
mod requests;
mod resolve;
mod service;
mod session;
#[cfg(test)]
mod tests;
mod xlibos;

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use rustix::process::{Resource, getrlimit};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtiofsd::filesystem::FsOptions;
use virtiofsd::fuse::InHeader;
use vm_memory::ByteValued;
use vmm_sys_util::epoll::EventSet;

pub use self::coherence::Coherence;
use self::host::Host;
pub use self::jobs::THREADS as FILE_THREADS;
use self::jobs::{Job, JobQueue, Posted};
pub use self::lock_port::LockPort;
use self::mounts::Mounts;
use self::muting::Muting;
use self::pacing::Pacing;
pub use self::request_port::RequestPort;
use self::requests::Requests;
use self::service::Service;
use self::session::FsState;
use self::xlibos::{ClientState, Sweep};
use super::{
    BlockingWork, Device, Fault, INDIRECT_DESCRIPTORS, Model, QUEUE_SIZE, Queues, Watcher,
};
use crate::config::Share;
use crate::dax::DaxWindow;
use crate::error::{During, Error};
use crate::memory::{self, Memory};
use crate::state::{Saved, State, StateError};

const QUEUES: usize = 2;
/// For FUSE's requests that get no reply, or for X-LibOS's inotify events.
const SIDE_QUEUE: usize = 0;
const TAG_LEN: usize = 36;
/// How long the guest may trust a name or attributes that are not watched.
const TRUST: Duration = Duration::from_secs(1);

// The tags of the host's events.
const MOUNTS_CHANGED: u32 = 0;
const FILES_CHANGED: u32 = 1;
const TIMER: u32 = 2;
const SWEEP: u32 = 3;

#[derive(Clone, Copy)]
pub struct Limits {
    nodes: usize,
    handles: usize,
    /// For nodes that are not open.
    idle_descriptors: usize,
    descriptors: usize,
}

impl Limits {
    fn for_this_process(guest_memory: u64) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        // The rest are for vCPUs, devices, taps and vsock connections.
        let descriptors = (limit - (limit / 2).min(1408)) as usize;
        // A node or an open file costs an honest guest more memory than this.
        let objects = (guest_memory / 768) as usize;
        Self {
            nodes: objects,
            handles: objects,
            idle_descriptors: (descriptors / 4).min(objects / 64).min(4096),
            descriptors,
        }
    }
}

pub struct Fs {
    tag: [u8; TAG_LEN],
    service: Arc<Service>,
    pub coherence: Arc<Coherence>,
    pacing: Pacing,
    muting: Arc<Muting>,
    /// These wait for a pass, since a paused VM's memory must not change.
    have_mounts_changed: bool,
    have_files_changed: bool,
    pub jobs: Arc<JobQueue>,
    /// What the last pass has left for the leader.
    next: Option<Job>,
}

impl Fs {
    pub fn new(
        share: Share,
        mountinfo: Option<File>,
        inotify: Option<OwnedFd>,
        memory: &Memory,
        dax: Option<Arc<DaxWindow>>,
        watcher: &Watcher,
    ) -> Result<Self, Error> {
        let limits = Limits::for_this_process(memory::size(memory));
        if let Some(file) = &mountinfo {
            let watched = watcher.watch(file, MOUNTS_CHANGED, EventSet::PRIORITY);
            watched.during("watch the mount table")?;
        }
        Self::with_limits(share, mountinfo, inotify, limits, memory, dax, watcher)
    }

    fn with_limits(
        share: Share,
        mountinfo: Option<File>,
        inotify: Option<OwnedFd>,
        limits: Limits,
        memory: &Memory,
        dax: Option<Arc<DaxWindow>>,
        watcher: &Watcher,
    ) -> Result<Self, Error> {
        if !(1..=TAG_LEN).contains(&share.tag.len()) {
            return Err(Error::Config(format!(
                "a share's tag has 1 to {TAG_LEN} bytes"
            )));
        }
        let mut tag = [0; TAG_LEN];
        tag[..share.tag.len()].copy_from_slice(share.tag.as_bytes());
        if !share.root.is_dir() {
            let problem = format!("the share {:?} is no directory", share.root);
            return Err(Error::Config(problem));
        }
        let host = Host::new(share.root.clone(), share.proc_self_fd, limits.descriptors);
        let listen = || {
            let (coherence, pacing) = (Coherence::new(memory, inotify, dax)?, Pacing::new()?);
            if let Some(inotify) = &coherence.watches.inotify {
                watcher.watch(inotify, FILES_CHANGED, EventSet::IN)?;
            }
            watcher.watch(&pacing.timer, TIMER, EventSet::IN)?;
            let sweep = Sweep::new()?;
            watcher.watch(&sweep.timer, SWEEP, EventSet::IN)?;
            watcher.wake_on(&*coherence.queue.bell)?;
            io::Result::Ok((coherence, pacing, sweep))
        };
        let (coherence, pacing, sweep) = listen().during("create the file server's events")?;
        let mounts = Mounts::new(share.root, mountinfo);
        let requests = Requests::new(host, mounts, coherence.watches.clone(), limits);
        let xlibos = xlibos::Server::new(
            requests.clone(),
            coherence.clone(),
            sweep,
            limits.descriptors,
        );
        let service = Service::new(requests, xlibos, memory);
        let service = service.during("give the file server the guest's memory")?;
        let jobs = JobQueue::new(service.clone());
        let jobs = jobs.and_then(|jobs| watcher.wake_on(&jobs.bell).map(|()| jobs));
        Ok(Self {
            tag,
            service,
            muting: Muting::new(watcher.clone(), coherence.clone()),
            coherence,
            pacing,
            have_mounts_changed: false,
            have_files_changed: false,
            jobs: jobs.during("create the file server's events")?,
            next: None,
        })
    }

    /// What the host has refused of the guest's queued changes, since the last call.
    pub fn take_lost_changes(&self) -> Vec<String> {
        self.service.xlibos.failures.take_messages()
    }

    pub fn lock_port(&self) -> LockPort {
        LockPort(self.service.clone())
    }

    /// The guest is told of the port only if this has been called.
    pub fn request_port(&self) -> RequestPort {
        RequestPort::new(self.service.clone(), self.muting.clone())
    }

    fn speaks_fuse(&self) -> bool {
        self.coherence.page.address().is_none()
    }

    /// Taking no more than one leaves the guest's kicks off while it is answered.
    fn next_job(&mut self, queues: &mut Queues) -> Result<Option<Job>, Fault> {
        let is_due = self.pacing.is_due(&self.coherence, self.muting.is_muted());
        if is_due || self.service.xlibos.has_chores() {
            return Ok(Some(Job::CatchUp));
        }
        if let Some(job) = self.jobs.take_released() {
            return Ok(Some(job));
        }
        for queue in usize::from(!self.speaks_fuse())..QUEUES {
            while let Some(chain) = queues.pop_descriptors(queue)? {
                let mut header = InHeader::default();
                let mut request = queues.check(queue, chain.head_index())?.readable;
                request.read(header.as_mut_slice());
                let job = Job::Request(Posted {
                    queue,
                    opcode: header.opcode,
                    table: queues.table(queue)?,
                    chain,
                });
                if let Some(job) = self.jobs.admit(job)? {
                    return Ok(Some(job));
                }
            }
        }
        Ok(None)
    }

    fn pass_on_events(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        let watches = &self.coherence.watches;
        if mem::take(&mut self.have_mounts_changed) {
            watches.count_all();
        }
        if mem::take(&mut self.have_files_changed) {
            watches.catch_up();
        }
        watches.drop_noisy();
        while watches.has_events()
            && let Some(mut chain) = queues.pop(SIDE_QUEUE)?
        {
            let events = watches.take_events(chain.writable.len());
            queues.push(SIDE_QUEUE, chain.head, chain.writable.write(&events))?;
        }
        Ok(())
    }
}

impl Drop for Fs {
    fn drop(&mut self) {
        self.jobs.close();
    }
}

impl Device for Fs {
    fn model(&self) -> &'static Model {
        &Model {
            name: "virtio-fs",
            id: VIRTIO_ID_FS,
            features: INDIRECT_DESCRIPTORS,
            queues: QUEUES,
            queue_size: QUEUE_SIZE,
        }
    }

    fn config(&self) -> Vec<u8> {
        [&self.tag[..], &(QUEUES as u32 - 1).to_le_bytes()].concat()
    }

    fn reset(&mut self) {
        self.jobs.reset();
        self.service.xlibos.end();
    }

    fn close(&mut self) {
        self.jobs.close();
        // The VM has its reason for ending already.
        let _ = self.service.xlibos.apply_queue();
        self.reset();
    }

    fn ready(&mut self, tag: u32, _: EventSet) {
        match tag {
            MOUNTS_CHANGED => {
                self.service.requests.mounts.expire();
                self.have_mounts_changed = true;
            }
            FILES_CHANGED => self.have_files_changed = true,
            SWEEP => self.service.xlibos.want_sweep(),
            _ => {
                self.pacing.expire();
                self.muting.end();
            }
        }
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        for (job, result) in self.jobs.take_finished() {
            let len = result?;
            if let Job::Request(Posted { queue, chain, .. }) = job {
                queues.push_late(queue, chain.head_index(), len)?;
            }
        }
        self.pass_on_events(queues)?;
        queues.announce()?;
        self.service.xlibos.plan_sweep();
        self.next = self.next_job(queues)?;
        Ok(())
    }

    fn take_blocking_work(&mut self) -> Option<BlockingWork> {
        Some(Box::new(self.jobs.lead(self.next.take()?)))
    }

    fn is_busy(&self) -> bool {
        let (queue, xlibos) = (&self.coherence.queue, &self.service.xlibos);
        if self.jobs.is_busy() {
            return true;
        }
        let has_work = queue.pending().is_some() || xlibos.await_survey();
        if has_work {
            queue.hurry();
        }
        has_work
    }

    fn let_go(&mut self) {
        self.service.requests.session.let_go_of_locks();
    }

    fn take_up(&mut self) -> Result<(), StateError> {
        self.service.requests.session.take_locks()
    }

    fn save(&self) -> Result<Saved, StateError> {
        match self.coherence.page.address() {
            Some(page) => Saved::of(&self.service.xlibos.save(page)?),
            None => Saved::of(&self.service.requests.session.save(&[])?),
        }
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        if saved.version > FsState::VERSION {
            let state = ClientState::open(saved)?;
            self.reset();
            return self.service.xlibos.restore(state);
        }
        let state: FsState = saved.open()?;
        self.reset();
        let Some(capable) = state.capable else {
            return Ok(());
        };
        self.service
            .mount(FsOptions::from_bits_truncate(capable))
            .map_err(|_| StateError::Unavailable("the share cannot be opened".into()))?;
        self.service.requests.session.restore(state, || Ok(()))
    }
}

fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// Accepts only a name that stays within its directory.
fn component(name: &CStr) -> io::Result<()> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(errno(libc::EINVAL)),
        name if name.contains(&b'/') => Err(errno(libc::EINVAL)),
        _ => Ok(()),
    }
}
