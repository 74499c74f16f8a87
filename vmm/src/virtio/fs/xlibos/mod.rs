//! Answers X-LibOS's own client, which caches what is watched and queues what it can. Kernels of the
//! first release speak FUSE instead. Both share the nodes, the handles and the locks.

mod contents;
mod deleted;
mod describe;
mod failures;
mod glance;
mod holds;
mod ioctls;
mod mappings;
mod names;
mod port;
mod queued;
mod saved;
mod stand_ins;
mod sweep;
pub mod wire;

use std::ffi::CStr;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustix::fs::inotify::ReadFlags as Kind;
use smallvec::SmallVec;
use virtiofsd::filesystem::{
    Context, Extensions, FileSystem, FsOptions, SetattrValid, SetxattrFlags,
};
use virtiofsd::fuse::SetattrIn;
use vm_memory::ByteValued;

use self::deleted::Survey;
pub use self::failures::Failures;
use self::holds::Holds;
pub use self::saved::ClientState;
pub use self::sweep::Sweep;
use self::wire::{REQUEST_LEN, Reply, Request, ask, op};
use super::attributes::Sized;
use super::coherence::page::HAS_PORT;
use super::coherence::{Coherence, Ring, Window};
use super::errno;
use super::host::Descriptor;
use super::requests::Requests;
use super::session::Session;
use crate::sync::lock;
use crate::virtio::Fault;
use crate::virtio::buffers::Buffers;
use crate::virtio::chain::Chain;

/// A name and a link's target.
const MAX_PARTS: usize = 8192;
const MAX_XATTR: usize = 64 << 10;

type Parts = SmallVec<[u8; 64]>;

pub struct Server {
    requests: Requests,
    pub coherence: Arc<Coherence>,
    holds: Mutex<Holds>,
    max_holds: usize,
    pub failures: Arc<Failures>,
    /// Held while the queue is applied.
    applying: Mutex<()>,
    /// Subscriptions of a restored guest, which only a file thread can take up.
    owed: Mutex<Vec<u64>>,
    survey: Mutex<Survey>,
    sweep: Mutex<Sweep>,
    has_port: AtomicBool,
    /// Of the protocol, as the guest speaks it.
    version: AtomicU32,
}

/// How a request has come.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Virtqueue,
    Port,
    /// Nobody waits for it.
    Queue,
}

/// One request, while it is carried out.
struct Call<'a, 'w> {
    server: &'a Server,
    session: &'a Session,
    window: &'a mut Window<'w>,
    request: Request,
    /// What follows the request: mostly names, each with its NUL.
    parts: &'a [u8],
    input: Buffers<'w>,
    output: Buffers<'w>,
    route: Route,
    /// The regular file that it has made, which is cheaper to ask than its node.
    made: Option<Arc<Descriptor>>,
    reply: Reply,
}

impl Server {
    pub fn new(
        requests: Requests,
        coherence: Arc<Coherence>,
        sweep: Sweep,
        descriptors: usize,
    ) -> Self {
        Self {
            requests,
            coherence,
            holds: Mutex::default(),
            // Each takes up to three.
            max_holds: descriptors / 8,
            failures: Arc::default(),
            applying: Mutex::default(),
            owed: Mutex::default(),
            survey: Mutex::default(),
            sweep: sweep.into(),
            has_port: AtomicBool::new(false),
            version: wire::VERSION.into(),
        }
    }

    fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }

    /// Returns the length of the reply.
    pub fn answer<'w>(&'w self, chain: Chain<'w>) -> Result<usize, Fault> {
        self.apply_queue()?;
        let (mut input, mut request) = (chain.readable, Request::default());
        input.read(request.as_mut_slice());
        let parts = read_parts(&request, &mut input)?;
        let len = self.reply(Route::Virtqueue, request, &parts, input, chain.writable);
        self.prepare_for_port(&request);
        len
    }

    fn reply<'w>(
        &'w self,
        route: Route,
        request: Request,
        parts: &[u8],
        input: Buffers<'w>,
        mut output: Buffers<'w>,
    ) -> Result<usize, Fault> {
        let version = match request.op {
            op::HELLO => request.flags,
            _ => self.version(),
        };
        let (mut front, room) = (output.split_front(wire::reply_len(version))?, output.len());
        let mut window = self.coherence.watches.window();
        if route == Route::Port {
            // No transport counts the others' changes before this reply.
            window.open();
        }
        let mut call = self.call(&mut window, request, parts, input);
        (call.output, call.route) = (output, route);
        if let Err(error) = call.run() {
            call.reply.error = code_of(&error);
        }
        Ok(front.write(call.reply.as_slice()) + room - call.output.len())
    }

    fn call<'a, 'w>(
        &'a self,
        window: &'a mut Window<'w>,
        request: Request,
        parts: &'a [u8],
        input: Buffers<'w>,
    ) -> Call<'a, 'w> {
        *lock(&self.survey) = Survey::Outdated;
        Call {
            server: self,
            session: &self.requests.session,
            window,
            request,
            parts,
            input,
            output: Buffers::default(),
            route: Route::Queue,
            made: None,
            reply: Reply::default(),
        }
    }

    /// Forgets the guest, whichever protocol it spoke.
    pub fn end(&self) {
        self.coherence.detach();
        self.requests.session.end();
        (self.mapped().into_iter()).for_each(|(node, _)| self.unmap(node));
        lock(&self.holds).clear();
        lock(&self.owed).clear();
        *lock(&self.survey) = Survey::Outdated;
        self.failures.clear();
    }

    fn attach(&self, version: u32, page: u64, ring: Ring, clock: u64) -> io::Result<()> {
        let coherence = &self.coherence;
        if !coherence.page.fits(page) || !queued::fits(&coherence.page.memory, ring) {
            return Err(errno(libc::EINVAL));
        }
        self.version.store(version, Relaxed);
        coherence.page.move_to(Some(page));
        (coherence.page).set(HAS_PORT, self.has_port.load(Relaxed).into());
        coherence.queue.attach(ring);
        coherence.watches.restart(clock);
        Ok(())
    }
}

fn read_parts(request: &Request, input: &mut Buffers) -> Result<Parts, Fault> {
    let len = (request.len as usize).checked_sub(REQUEST_LEN);
    let len = len.filter(|&len| len <= MAX_PARTS).ok_or(Fault::Request)?;
    let mut parts = Parts::from_elem(0, len);
    let is_whole = input.read(&mut parts) == parts.len();
    is_whole.then_some(parts).ok_or(Fault::Short)
}

pub fn code_of(error: &io::Error) -> u32 {
    error.raw_os_error().unwrap_or(libc::EIO) as u32
}

impl<'a> Call<'a, '_> {
    fn run(&mut self) -> io::Result<()> {
        let Request { node, other, .. } = self.request;
        let (requests, context) = (&self.server.requests, self.context());
        match self.request.op {
            op::HELLO => self.hello(),
            op::NOTHING => Ok(()),
            op::LOOKUP => self.lookup(),
            op::GETATTR => self.getattr(),
            op::SETATTR => self.setattr(),
            op::FORGET => {
                self.forget(node);
                Ok(())
            }
            op::MAKE => self.make(),
            op::LINK => self.link(),
            op::UNLINK => self.unlink(),
            op::RENAME => self.rename(),
            op::HOLD => self.hold(),
            op::RELEASE => {
                self.release();
                Ok(())
            }
            op::OPEN => {
                let access = self.request.mode & libc::O_ACCMODE as u32;
                // It is for locks, which an append-only file can have too.
                self.reply.value = self.session.open(node, access | libc::O_APPEND as u32)?;
                self.tell_if_alone();
                Ok(())
            }
            op::CLOSE => {
                self.window.expect(node, Kind::CLOSE_WRITE);
                self.session.release(other)
            }
            op::READ => self.read(),
            op::FETCH => self.fetch(),
            op::WRITE => self.write(),
            op::FLUSH => self.flush(),
            op::FSYNC => self.fsync(),
            op::SYNCFS => requests.syncfs(context, node),
            op::FALLOCATE => self.fallocate(),
            op::COPY => self.copy(),
            op::SEEK => self.seek(),
            op::STATFS => self.statfs(),
            op::READLINK => {
                self.reply.value = self.output.write(&requests.readlink(context, node)?) as u64;
                Ok(())
            }
            op::LIST => self.list(),
            op::GETXATTR => self.get_xattr(),
            op::LISTXATTR => self.list_xattrs(),
            op::SETXATTR | op::REMOVEXATTR => self.set_xattr(),
            op::LOCK | op::TEST_LOCK => self.lock(),
            op::SUBSCRIBE => self.server.subscribe(node),
            op::MAP => self.map(),
            op::UNMAP => {
                self.unmap();
                Ok(())
            }
            op::TOUCH => self.touch(),
            op::WAKE => self.wake(),
            op::CLONE => self.clone_range(),
            op::GETFLAGS => self.get_flags(),
            op::SETFLAGS => self.set_flags(),
            op::EXTENTS => self.extents(),
            _ => Err(errno(libc::ENOSYS)),
        }
    }

    fn is_queued(&self) -> bool {
        self.route == Route::Queue
    }

    fn context(&self) -> Context {
        Context {
            uid: self.request.uid.into(),
            gid: self.request.gid.into(),
            pid: 0,
        }
    }

    fn groups(&self) -> Extensions {
        let group = Some(self.request.group).filter(|&group| group != u32::MAX);
        Extensions {
            secctx: None,
            sup_gids: group.into_iter().map(Into::into).collect(),
        }
    }

    /// The next of the parts.
    fn name(&mut self) -> io::Result<&'a CStr> {
        let name = CStr::from_bytes_until_nul(self.parts).map_err(|_| errno(libc::EINVAL))?;
        self.parts = &self.parts[name.count_bytes() + 1..];
        Ok(name)
    }

    fn number(&mut self) -> io::Result<u64> {
        let split = self.parts.split_first_chunk();
        let (bytes, rest) = split.ok_or_else(|| errno(libc::EINVAL))?;
        self.parts = rest;
        Ok(u64::from_le_bytes(*bytes))
    }

    fn hello(&mut self) -> io::Result<()> {
        if !wire::VERSIONS.contains(&self.request.flags) {
            return Err(errno(libc::EPROTO));
        }
        self.server.end();
        self.session.begin(FsOptions::empty())?;
        let ring = Ring {
            address: self.request.other,
            size: self.request.size,
            tail: 0,
        };
        self.reply.value = self.server.max_holds as u64;
        (self.server).attach(self.request.flags, self.request.offset, ring, 0)
    }

    fn forget(&mut self, node: u64) {
        // Closing the last descriptor of a deleted file ends it.
        self.window.expect(node, Kind::DELETE_SELF);
        let mut tables = self.session.tables();
        tables.nodes.forget(node, self.request.size);
        if tables.nodes.get(node).is_err() {
            self.server.failures.take(node);
        }
    }

    fn setattr(&mut self) -> io::Result<()> {
        let request = self.request;
        let mut valid = SetattrValid::from_bits_truncate(request.flags);
        let to = SetattrIn {
            atime: self.number()?,
            atimensec: self.number()? as u32,
            mtime: self.number()?,
            mtimensec: self.number()? as u32,
            size: request.size,
            mode: request.mode,
            uid: request.uid.into(),
            gid: request.gid.into(),
            ..SetattrIn::default()
        };
        let modifies = valid.intersects(SetattrValid::SIZE | SetattrValid::MTIME);
        let file = self.server.held(request.node, ask::FOR_WRITING);
        let mut kinds = Kind::ATTRIB;
        kinds.set(Kind::MODIFY, modifies);
        kinds.set(Kind::CLOSE_WRITE, modifies && file.is_none());
        self.window.expect(request.node, kinds);
        let (inode, host) = (self.session.resolve(request.node)?, &self.session.host);
        if request.has(ask::DROP_PRIVILEGES) {
            valid.remove(SetattrValid::MODE);
            // A server that may not lacks CAP_FSETID too, and the host's kernel then sees to it.
            let _ = host.chmod(&inode, request.mode);
        }
        host.change(&inode, file.as_deref(), &to, valid)
    }

    fn statfs(&mut self) -> io::Result<()> {
        let s = (self.server.requests).statfs(self.context(), self.request.node)?;
        let (sizes, files) = ([s.f_bsize, s.f_frsize], [s.f_files, s.f_ffree, s.f_namemax]);
        for number in [&sizes[..], &[s.f_blocks, s.f_bfree, s.f_bavail], &files].concat() {
            self.output.write(&number.to_le_bytes());
        }
        Ok(())
    }

    fn get_xattr(&mut self) -> io::Result<()> {
        let name = stand_ins::host_name(self.name()?).ok_or_else(|| errno(libc::ENODATA))?;
        let (inode, room) = (self.session.resolve(self.request.node)?, self.output.len());
        self.reply.value = match self.session.host.get_xattr(&inode, &name, room as u32)? {
            Sized::Length(len) => len.into(),
            Sized::Bytes(bytes) => self.output.write(&bytes) as u64,
        };
        Ok(())
    }

    fn list_xattrs(&mut self) -> io::Result<()> {
        let (inode, host) = (self.session.resolve(self.request.node)?, &self.session.host);
        let mut names = Vec::new();
        if let Sized::Length(len @ 1..) = host.list_xattrs(&inode, 0)?
            && let Sized::Bytes(all) = host.list_xattrs(&inode, len.saturating_add(1024))?
        {
            names = stand_ins::guest_names(&all, self.request.has(ask::WITH_TRUSTED));
        }
        if (1..names.len()).contains(&self.output.len()) {
            return Err(errno(libc::ERANGE));
        }
        self.output.write(&names);
        self.reply.value = names.len() as u64;
        Ok(())
    }

    fn set_xattr(&mut self) -> io::Result<()> {
        let (request, requests) = (self.request, &self.server.requests);
        let name = &stand_ins::host_name(self.name()?).ok_or_else(|| errno(libc::EPERM))?;
        self.window.expect(request.node, Kind::ATTRIB);
        if request.op == op::REMOVEXATTR {
            return requests.removexattr(self.context(), request.node, name);
        }
        // One byte more than Linux allows, so that it refuses.
        let mut value = vec![0; self.input.len().min(MAX_XATTR + 1)];
        self.input.read(&mut value);
        let mut more = SetxattrFlags::empty();
        let drops_group = request.has(ask::DROP_PRIVILEGES);
        more.set(SetxattrFlags::SETXATTR_ACL_KILL_SGID, drops_group);
        let (context, node) = (self.context(), request.node);
        requests.setxattr(context, node, name, &value, request.mode, more)
    }
}
