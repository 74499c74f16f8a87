//! virtio-fs: a directory of the host, served in process by the virtiofsd crate.

mod changes;
mod descriptor;
mod freshness;
mod guard;
mod locks;
mod nodes;
mod service;
mod session;
#[cfg(test)]
mod tests;
mod watches;

use std::ffi::CStr;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, mem};

use virtio_queue::DescriptorChain;
use virtiofsd::filesystem::{Context, FsOptions};
use virtiofsd::fuse::{InHeader, Opcode};
use virtiofsd::passthrough::{self, NegotiationMode, PassthroughFs};
use vm_memory::ByteValued;
use vmm_sys_util::eventfd::EventFd;

pub use self::changes::Changes;
use self::guard::Guard;
use self::service::Service;
use self::session::FsState;
use super::{Device, Fault, INDIRECT_DESCRIPTORS, Model, QUEUE_SIZE, Queues, Watcher};
use crate::config::Share;
use crate::error::{During, Error, os_result};
use crate::memory::{self, Memory};
use crate::state::{Saved, StateError};
use crate::thread::{event, lock};

/// One for requests that get no reply, and one for the rest.
const QUEUES: usize = 2;
const TAG_LEN: usize = 36;
/// How long the guest may trust a name or attributes. It never caches that a
/// name is missing.
const TRUST: Duration = Duration::from_secs(1);

/// Threads for the requests that wait for the disk, so that others need not.
const HELPERS: usize = 3;
const SLOW: [Opcode; 5] = [
    Opcode::Fsync,
    Opcode::Fsyncdir,
    Opcode::Syncfs,
    Opcode::Fallocate,
    Opcode::CopyFileRange,
];
const MAX_DELEGATED: usize = 64;

#[derive(Clone, Copy)]
struct Limits {
    nodes: usize,
    handles: usize,
    /// For nodes that are not open.
    idle_descriptors: usize,
    descriptors: u64,
}

impl Limits {
    fn for_this_process(guest_memory: u64) -> io::Result<Self> {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: writes one rlimit.
        os_result(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) })?;
        // The rest are for vCPUs, taps and vsock connections.
        let descriptors = limit.rlim_cur - (limit.rlim_cur / 2).min(1280);
        // A node or an open file costs an honest guest more memory than this.
        let objects = (guest_memory / 768) as usize;
        Ok(Self {
            nodes: objects,
            handles: objects,
            idle_descriptors: (descriptors as usize / 4).min(objects / 64).min(4096),
            descriptors,
        })
    }
}

pub struct Fs {
    tag: [u8; TAG_LEN],
    service: Arc<Service>,
    pub changes: Arc<Changes>,
    jobs: Sender<Job>,
    desk: Arc<Desk>,
    delegated: usize,
    /// Counts resets, so that a late answer does not land in a new queue.
    generation: u64,
}

struct Job {
    generation: u64,
    queue: usize,
    chain: DescriptorChain<Memory>,
}

/// Where the helpers take jobs and leave results.
struct Desk {
    jobs: Mutex<Receiver<Job>>,
    done: Mutex<Vec<(Job, Result<usize, Fault>)>>,
    bell: EventFd,
}

impl Fs {
    pub fn new(share: Share, memory: &Memory, watcher: &Watcher) -> Result<Self, Error> {
        let limits =
            Limits::for_this_process(memory::size(memory)).during("read the descriptor limit")?;
        Self::with_limits(share, limits, memory, watcher)
    }

    fn with_limits(
        share: Share,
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
        let root = share.root.to_str().filter(|_| share.root.is_dir());
        let root = root.ok_or_else(|| {
            Error::Config(format!(
                "the share {:?} is no directory with a UTF-8 name",
                share.root
            ))
        })?;
        let backend = PassthroughFs::new(passthrough::Config {
            root_dir: root.into(),
            proc_sfd_rawfd: Some(share.proc_self_fd),
            entry_timeout: TRUST,
            attr_timeout: TRUST,
            xattr: true,
            posix_acl: NegotiationMode::Auto,
            announce_submounts: true,
            guest_fd_limit: limits.descriptors,
            ..Default::default()
        });
        let changes = Changes::new(memory).during("handle SIGIO")?;
        let guard = Guard::new(backend.during("open the share")?, changes.clone(), limits);
        let (jobs, receiver) = channel();
        let bell = event().and_then(|bell| watcher.wake_on(&bell).map(|()| bell));
        Ok(Self {
            tag,
            service: Service::new(guard, memory)
                .during("give the file server the guest's memory")?,
            changes,
            jobs,
            desk: Arc::new(Desk {
                jobs: Mutex::new(receiver),
                done: Mutex::default(),
                bell: bell.during("create the file server's events")?,
            }),
            delegated: 0,
            generation: 0,
        })
    }

    /// Each must be given a thread. They return once the device is closed.
    pub fn helpers(&self) -> [impl FnOnce() + Send + use<>; HELPERS] {
        std::array::from_fn(|_| {
            let (service, desk) = (self.service.clone(), self.desk.clone());
            move || {
                let next = || lock(&desk.jobs).recv();
                while let Ok(job) = next() {
                    let result = service.answer(job.chain.clone());
                    lock(&desk.done).push((job, result));
                    let _ = desk.bell.write(1);
                }
            }
        })
    }

    fn delegate(&mut self, queue: usize, chain: &DescriptorChain<Memory>) -> bool {
        let job = Job {
            generation: self.generation,
            queue,
            chain: chain.clone(),
        };
        let taken = self.delegated < MAX_DELEGATED && self.jobs.send(job).is_ok();
        self.delegated += usize::from(taken);
        taken
    }
}

impl Device for Fs {
    fn model(&self) -> &'static Model {
        &Model {
            name: "virtio-fs",
            id: 26,
            features: INDIRECT_DESCRIPTORS,
            queues: QUEUES,
            queue_size: QUEUE_SIZE,
        }
    }

    fn config(&self) -> Vec<u8> {
        [&self.tag[..], &(QUEUES as u32 - 1).to_le_bytes()].concat()
    }

    fn reset(&mut self) {
        self.generation += 1;
        self.service.guard.session().end();
    }

    fn close(&mut self) {
        self.reset();
        self.jobs = channel().0;
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        let done = mem::take(&mut *lock(&self.desk.done));
        self.delegated -= done.len();
        for (job, result) in done
            .into_iter()
            .filter(|(job, _)| job.generation == self.generation)
        {
            self.changes.catch_up();
            queues.push(job.queue, job.chain.head_index(), result?)?;
        }
        for queue in 0..QUEUES {
            while let Some(descriptors) = queues.pop_descriptors(queue)? {
                let mut chain = queues.check(queue, descriptors.head_index())?;
                let mut header = InHeader::default();
                chain.readable.read(header.as_mut_slice());
                let is_slow = SLOW.iter().any(|&opcode| opcode as u32 == header.opcode);
                if !(is_slow && self.delegate(queue, &descriptors)) {
                    let len = self.service.answer(descriptors)?;
                    self.changes.catch_up();
                    queues.push(queue, chain.head, len)?;
                    queues.announce()?;
                }
            }
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.delegated > 0
    }

    fn let_go(&mut self) {
        self.service.guard.session().let_go_of_locks();
    }

    fn take_up(&mut self) -> Result<(), StateError> {
        self.service.guard.session().take_locks()
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&self.service.guard.session().save()?)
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
        self.service.guard.session().restore(state)
    }
}

fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// For the calls in which the caller's identity plays no part.
fn nobody() -> Context {
    InHeader::default().into()
}

/// Accepts only a name that stays within its directory.
fn component(name: &CStr) -> io::Result<()> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(errno(libc::EINVAL)),
        name if name.contains(&b'/') => Err(errno(libc::EINVAL)),
        _ => Ok(()),
    }
}
