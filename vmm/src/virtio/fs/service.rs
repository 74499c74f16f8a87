//! Answers one request, on whichever thread it is given to.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, RwLock};

use vhost_user_backend::bitmap::BitmapMmapRegion;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{DescriptorChain, Queue, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::filesystem::{Extensions, FileSystem, FsOptions};
use virtiofsd::fuse::{
    BatchForgetIn, CreateIn, EntryOut, ExtHeader, ExtType, ForgetIn, ForgetOne, InHeader,
    KERNEL_MINOR_VERSION, KERNEL_VERSION, LkIn, Opcode, OpenOut, OutHeader,
};
use virtiofsd::server::Server;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    ByteValued, Bytes, GuestAddress, GuestMemory, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap,
};

use super::creator::Creator;
use super::errno;
use super::jobs::Job;
use super::mounts::FileSystemId;
use super::requests::Requests;
use super::xlibos::{self, wire};
use crate::memory::Memory;
use crate::virtio::Fault;

/// What the first release's kernels add to FUSE. Each carries one number, and is answered as an
/// open is.
///
/// Opens a node for reading. The reply never says that it is watched, so the guest keeps none.
pub const OPEN_TO_KEEP: u32 = 0x5801;
/// Gives another handle, for reading, on the file that a handle has open.
pub const OPEN_AGAIN: u32 = 0x5802;

pub struct Service {
    pub requests: Requests,
    pub xlibos: xlibos::Server,
    /// The file threads share it. A vCPU's thread answers only if it can have it alone.
    pub turn: RwLock<()>,
    server: Server<Requests>,
    for_listings: Server<Requests>,
    /// The guest's memory, as the type that virtiofsd takes.
    view: GuestMemoryMmap<BitmapMmapRegion>,
    /// Keeps `view` mapped.
    memory: Memory,
}

impl Service {
    pub fn new(
        requests: Requests,
        xlibos: xlibos::Server,
        memory: &Memory,
    ) -> io::Result<Arc<Self>> {
        let alias = |region: &GuestRegionMmap| {
            let builder =
                MmapRegionBuilder::new_with_bitmap(region.size(), BitmapMmapRegion::default());
            // SAFETY: the pointer and size are those of a mapping that outlives the alias.
            let alias = unsafe { builder.with_raw_mmap_pointer(region.as_ptr()) }.build();
            GuestRegionMmap::new(alias.map_err(io::Error::other)?, region.start_addr())
                .ok_or_else(|| io::Error::other("a memory region wraps around"))
        };
        let regions = memory.iter().map(alias).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self {
            server: Server::new(requests.clone()),
            for_listings: Server::new(requests.for_listings()),
            requests,
            xlibos,
            turn: RwLock::default(),
            view: GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?,
            memory: memory.clone(),
        }))
    }

    /// Returns the length of the reply. The descriptors are read afresh here, so
    /// nothing that was learnt of them before may be relied on.
    pub fn answer(&self, job: &Job) -> Result<usize, Fault> {
        let _shared = self.turn.read();
        match job {
            Job::Request(request) if wire::op::ALL.contains(&request.opcode) => {
                let head = request.chain.head_index();
                self.xlibos
                    .answer(request.table.chain(&self.memory, head, None)?)
            }
            Job::Request(request) => self.answer_fuse(request.chain.clone()),
            Job::CatchUp => self.xlibos.catch_up().map(|()| 0),
        }
    }

    fn answer_fuse(&self, chain: DescriptorChain<Memory>) -> Result<usize, Fault> {
        let request = Reader::new(&self.view, chain.clone()).map_err(|_| Fault::Address)?;
        let mut reply = Writer::new(&self.view, chain).map_err(|_| Fault::Address)?;
        // virtiofsd panics on some requests that leave no room for a reply.
        if reply.available_bytes() < size_of::<OutHeader>() {
            return self.forget(request).map(|()| 0).map_err(|_| Fault::Short);
        }
        let mut body = request.clone();
        let header: InHeader = body.read_obj().map_err(|_| Fault::Short)?;
        let outcome = match Opcode::try_from(header.opcode) {
            Ok(opcode @ (Opcode::Getlk | Opcode::Setlk | Opcode::Setlkw)) => {
                self.lock(opcode, body)
            }
            Ok(Opcode::TmpFile) => self.tmpfile(header, body),
            _ if matches!(header.opcode, OPEN_TO_KEEP | OPEN_AGAIN) => self.open(header, body),
            opcode => {
                let server = match opcode {
                    Ok(Opcode::Readdirplus) => &self.for_listings,
                    _ => &self.server,
                };
                match server.handle_message::<()>(request, reply.clone(), None) {
                    Ok(len) => return Ok(len),
                    Err(_) => Err(errno(libc::EINVAL)),
                }
            }
        };
        let (error, body) = match outcome {
            Ok(body) => (0, body),
            Err(error) => (-error.raw_os_error().unwrap_or(libc::EINVAL), Vec::new()),
        };
        let (len, unique) = ((size_of::<OutHeader>() + body.len()) as u32, header.unique);
        let message = [OutHeader { len, error, unique }.as_slice(), &body].concat();
        reply.write(&message).map_err(|_| Fault::Short)
    }

    /// The file system that a request would wait for, if any.
    pub fn file_system_of(&self, job: &Job) -> Option<FileSystemId> {
        let Job::Request(posted) = job else {
            return None;
        };
        let mut request = Reader::new(&self.view, posted.chain.clone()).ok()?;
        // X-LibOS's requests have their opcode and node in the same places.
        let header: InHeader = request.read_obj().ok()?;
        let mut name = Vec::new();
        let name_offset = match Opcode::try_from(header.opcode) {
            Ok(Opcode::Forget | Opcode::BatchForget | Opcode::Interrupt) => return None,
            Ok(Opcode::Lookup) => Some(0),
            _ if header.opcode == wire::op::NOTHING => return None,
            _ if header.opcode == wire::op::LOOKUP => {
                Some(wire::REQUEST_LEN - size_of::<InHeader>())
            }
            _ => None,
        };
        if let Some(offset) = name_offset {
            let mut bounded = request
                .split_at(offset)
                .ok()?
                .take(libc::NAME_MAX as u64 + 1);
            bounded.read_to_end(&mut name).ok()?;
            name.truncate(name.iter().position(|&byte| byte == 0).unwrap_or(0));
        }
        let directory = self
            .requests
            .session
            .tables()
            .nodes
            .whereabouts(header.nodeid);
        let path = directory.map(|path| Path::new(&path).join(&*String::from_utf8_lossy(&name)));
        let file_system = path.map(|path| self.requests.mounts.file_system_of(&path));
        Some(file_system.unwrap_or_default())
    }

    /// virtiofsd has no locks.
    fn lock(&self, opcode: Opcode, mut body: Reader) -> io::Result<Vec<u8>> {
        let request = body.read_obj::<LkIn>()?.into();
        let session = &self.requests.session;
        match opcode {
            Opcode::Getlk => Ok(session.test_lock(request)?.as_slice().into()),
            _ => session.set_lock(request).map(|()| Vec::new()),
        }
    }

    /// virtiofsd does not parse it.
    fn tmpfile(&self, header: InHeader, mut body: Reader) -> io::Result<Vec<u8>> {
        let request: CreateIn = body.read_obj()?;
        // The only extension that the guest sends is one group, after a name that means nothing.
        let mut more = Extensions::default();
        if header.total_extlen > 0 {
            let len = usize::from(header.total_extlen) * 8;
            let start = body.available_bytes().saturating_sub(len);
            let mut end = body.split_at(start).map_err(io::Error::other)?;
            let kind = ExtType::try_from(end.read_obj::<ExtHeader>()?.ext_type);
            if let (Ok(ExtType::SupGroups), [1, group]) = (kind, end.read_obj::<[u32; 2]>()?) {
                more.sup_gids.push(group.into());
            }
        }
        let creator = Creator::new(header.into(), request.umask, more);
        let (entry, fh) = (self.requests).create_file(
            creator,
            header.nodeid,
            None,
            request.mode,
            request.flags,
        )?;
        let opened = OpenOut {
            fh,
            ..OpenOut::default()
        };
        Ok([EntryOut::from(entry).as_slice(), opened.as_slice()].concat())
    }

    fn open(&self, header: InHeader, mut body: Reader) -> io::Result<Vec<u8>> {
        const READ: u32 = libc::O_RDONLY as u32;
        let number = body.read_obj::<u64>()?;
        let session = &self.requests.session;
        let mut reply = OpenOut::default();
        if header.opcode == OPEN_AGAIN {
            let node = session.handle(number)?.node;
            reply.fh = session.open(node, READ)?;
        } else {
            let (handle, options) = session.open_fresh(header.into(), header.nodeid, READ)?;
            (reply.fh, reply.open_flags) = (handle, options.bits());
        }
        Ok(reply.as_slice().into())
    }

    /// Does what the guest's FUSE_INIT did. The server keeps the options that
    /// say how to parse requests, and takes them only from such a message.
    pub fn mount(&self, capable: FsOptions) -> io::Result<()> {
        const RING: u64 = 0x100;
        const REQUEST: u64 = 0x200;
        const REPLY: u64 = 0x400;
        const ROOM: u32 = 0x200;
        let (next, write) = (1, 2);
        let header = InHeader {
            opcode: Opcode::Init as u32,
            ..InHeader::default()
        };
        let init = [
            KERNEL_VERSION,
            KERNEL_MINOR_VERSION,
            0,
            capable.bits() as u32,
            (capable.bits() >> 32) as u32,
        ];
        let descriptors = [
            Descriptor::new(REQUEST, ROOM, next, 1),
            Descriptor::new(REPLY, ROOM, write, 0),
        ];
        let scratch = GuestMemoryMmap::<BitmapMmapRegion>::from_ranges(&[(GuestAddress(0), 4096)])
            .map_err(io::Error::other)?;
        let pieces = [
            (
                0,
                [descriptors[0].as_slice(), descriptors[1].as_slice()].concat(),
            ),
            (RING, vec![0, 0, 1, 0]),
            (
                REQUEST,
                [header.as_slice(), init.map(u32::to_le_bytes).as_flattened()].concat(),
            ),
        ];
        for (address, bytes) in pieces {
            scratch
                .write_slice(&bytes, GuestAddress(address))
                .map_err(io::Error::other)?;
        }
        let mut queue = Queue::new(2).map_err(io::Error::other)?;
        queue.set_avail_ring_address(Some(RING as u32), None);
        queue.set_ready(true);
        let chain = queue
            .pop_descriptor_chain(&scratch)
            .ok_or(io::ErrorKind::InvalidData)?;
        let request = Reader::new(&scratch, chain.clone()).map_err(io::Error::other)?;
        let reply = Writer::new(&scratch, chain).map_err(io::Error::other)?;
        self.server
            .handle_message::<()>(request, reply, None)
            .map_err(io::Error::other)?;
        match scratch
            .read_obj::<OutHeader>(GuestAddress(REPLY))
            .map_err(io::Error::other)?
            .error
        {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }

    /// Handles the requests that get no reply.
    fn forget(&self, mut request: Reader) -> io::Result<()> {
        let header: InHeader = request.read_obj()?;
        match Opcode::try_from(header.opcode) {
            Ok(Opcode::Forget) => {
                let count = request.read_obj::<ForgetIn>()?.nlookup;
                self.requests.forget(header.into(), header.nodeid, count);
            }
            Ok(Opcode::BatchForget) => {
                let count = request.read_obj::<BatchForgetIn>()?.count;
                for _ in 0..count.min(u16::MAX.into()) {
                    let mut one = ForgetOne::default();
                    request.read_exact(one.as_mut_slice())?;
                    self.requests.forget(header.into(), one.nodeid, one.nlookup);
                }
            }
            Ok(Opcode::Interrupt) => {}
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        }
        Ok(())
    }
}
