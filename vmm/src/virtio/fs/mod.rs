//! virtio-fs: a directory of the host, served in process. The virtiofsd crate parses the requests.

mod attributes;
mod changes;
mod creator;
mod freshness;
mod host;
mod jobs;
mod locks;
mod mounts;
mod nodes;
mod quota;
mod requests;
mod resolve;
mod service;
mod session;
#[cfg(test)]
mod tests;
mod watches;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtiofsd::filesystem::FsOptions;
use virtiofsd::fuse::InHeader;
use vm_memory::ByteValued;
use vmm_sys_util::epoll::EventSet;

pub use self::changes::Changes;
use self::host::Host;
pub use self::jobs::THREADS as FILE_THREADS;
use self::jobs::{Job, JobQueue};
use self::mounts::Mounts;
use self::requests::Requests;
use self::service::Service;
use self::session::FsState;
use super::{
    BlockingWork, Device, Fault, INDIRECT_DESCRIPTORS, Model, QUEUE_SIZE, Queues, Watcher,
};
use crate::config::Share;
use crate::error::{During, Error};
use crate::memory::{self, Memory};
use crate::state::{Saved, StateError};

/// One for requests that get no reply, and one for the rest.
const QUEUES: usize = 2;
const TAG_LEN: usize = 36;
/// How long the guest may trust a name or attributes. It never caches that a
/// name is missing.
const TRUST: Duration = Duration::from_secs(1);

/// The tag of the mount table's events.
const MOUNTS_CHANGED: u32 = 0;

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
        // The rest are for vCPUs, taps and vsock connections.
        let descriptors = (limit - (limit / 2).min(1280)) as usize;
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
    pub changes: Arc<Changes>,
    pub jobs: Arc<JobQueue>,
    /// What the last pass has left for the leader.
    next: Option<Job>,
}

impl Fs {
    pub fn new(
        share: Share,
        mountinfo: Option<File>,
        memory: &Memory,
        watcher: &Watcher,
    ) -> Result<Self, Error> {
        let limits = Limits::for_this_process(memory::size(memory));
        if let Some(file) = &mountinfo {
            let watched = watcher.watch(file, MOUNTS_CHANGED, EventSet::PRIORITY);
            watched.during("watch the mount table")?;
        }
        Self::with_limits(share, mountinfo, limits, memory, watcher)
    }

    fn with_limits(
        share: Share,
        mountinfo: Option<File>,
        limits: Limits,
        memory: &Memory,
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
        let changes = Changes::new(memory).during("handle SIGIO")?;
        let mounts = Mounts::new(share.root, mountinfo);
        let requests = Requests::new(host, mounts, changes.clone(), limits);
        let service =
            Service::new(requests, memory).during("give the file server the guest's memory")?;
        let jobs = JobQueue::new(service.clone());
        let jobs = jobs.and_then(|jobs| watcher.wake_on(&jobs.bell).map(|()| jobs));
        Ok(Self {
            tag,
            service,
            changes,
            jobs: jobs.during("create the file server's events")?,
            next: None,
        })
    }

    /// Taking no more than one leaves the guest's kicks off while it is answered.
    fn next_job(&self, queues: &mut Queues) -> Result<Option<Job>, Fault> {
        if let Some(job) = self.jobs.take_released() {
            return Ok(Some(job));
        }
        for queue in 0..QUEUES {
            while let Some(chain) = queues.pop_descriptors(queue)? {
                let mut header = InHeader::default();
                let mut request = queues.check(queue, chain.head_index())?.readable;
                request.read(header.as_mut_slice());
                let job = Job {
                    queue,
                    opcode: header.opcode,
                    chain,
                };
                if let Some(job) = self.jobs.admit(job)? {
                    return Ok(Some(job));
                }
            }
        }
        Ok(None)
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
        self.service.requests.session.end();
    }

    fn close(&mut self) {
        self.jobs.close();
        self.reset();
    }

    fn ready(&mut self, _: u32, _: EventSet) {
        self.service.requests.mounts.expire();
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        self.changes.serve_here();
        for (job, result) in self.jobs.take_finished() {
            self.changes.catch_up();
            queues.push_late(job.queue, job.chain.head_index(), result?)?;
        }
        queues.announce()?;
        self.next = self.next_job(queues)?;
        Ok(())
    }

    fn take_blocking_work(&mut self) -> Option<BlockingWork> {
        Some(Box::new(self.jobs.lead(self.next.take()?)))
    }

    fn is_busy(&self) -> bool {
        self.jobs.is_busy()
    }

    fn let_go(&mut self) {
        self.service.requests.session.let_go_of_locks();
    }

    fn take_up(&mut self) -> Result<(), StateError> {
        self.service.requests.session.take_locks()
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&self.service.requests.session.save()?)
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        let state: FsState = saved.open()?;
        self.reset();
        let Some(capable) = state.capable else {
            return Ok(());
        };
        self.service
            .mount(FsOptions::from_bits_truncate(capable))
            .map_err(|_| StateError::Unavailable("the share cannot be opened".into()))?;
        self.service.requests.session.restore(state)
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
