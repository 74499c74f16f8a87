//! Takes a request from the guest's port buffer, if a vCPU's thread may carry it out.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

use vm_memory::ByteValued;

use super::wire::{Request, ask, op, port, reply_len};
use super::{Parts, Route, Server, read_parts};
use crate::memory;
use crate::virtio::Fault;
use crate::virtio::buffers::Buffers;

pub struct PortRequest<'a> {
    request: Request,
    parts: Parts,
    /// The data of a write.
    input: Buffers<'a>,
    /// Room for the reply, and then for its data.
    output: Buffers<'a>,
}

impl Server {
    /// The guest hears of it when it next mounts the share, or is restored.
    pub fn offer_port(&self) {
        self.has_port.store(true, Relaxed);
    }

    /// None for one that is malformed too, which a file thread then refuses.
    pub fn port_request(&self) -> Option<PortRequest<'_>> {
        let page = &self.coherence.page;
        let buffer = memory::slice(&page.memory, page.port()?, port::LEN)?;
        let [mut head, mut input, mut output] = [(); 3].map(|()| Buffers::default());
        head.append(
            buffer
                .subslice(port::REQUEST, port::DATA - port::REQUEST)
                .ok()?,
        );
        let mut request = Request::default();
        head.read(request.as_mut_slice());
        let parts = read_parts(&request, &mut head).ok()?;
        let room = (request.size as usize).min(port::LEN - port::DATA);
        output.append(buffer.subslice(0, reply_len(self.version())).ok()?);
        let data = buffer.subslice(port::DATA, room).ok()?;
        match request.op {
            op::WRITE => input.append(data),
            _ => output.append(data),
        }
        self.stays_local(&request, &parts).then_some(PortRequest {
            request,
            parts,
            input,
            output,
        })
    }

    /// Whether it is short, and cannot lead to a file system that waits for another machine or process.
    fn stays_local(&self, request: &Request, parts: &[u8]) -> bool {
        let session = &self.requests.session;
        let enters_no_mount = || {
            let path = || session.tables().nodes.path(request.node);
            CStr::from_bytes_until_nul(parts).is_ok_and(|name| {
                !(self.requests.mounts).is_mount_point(path, &name.to_string_lossy())
            })
        };
        let is_local = |id| session.tables().nodes.is_local(id);
        self.nodes_used_by(request).all(is_local)
            && op::BY_PORT.contains(&request.op)
            && (request.op != op::LOOKUP || (!request.has(ask::AHEAD) && enters_no_mount()))
    }

    /// GETATTR also checks the file's name in its directory.
    fn nodes_used_by(&self, request: &Request) -> impl Iterator<Item = u64> {
        let parent = || {
            self.requests
                .session
                .tables()
                .nodes
                .get(request.node)
                .ok()?
                .parent()
        };
        let parent = (request.op == op::GETATTR).then(parent).flatten();
        parent.into_iter().chain([request.node])
    }

    /// A node that has been found again by its name may be on another file system by now. Until a
    /// file thread has looked, the port declines its requests.
    pub(super) fn prepare_for_port(&self, answered: &Request) {
        if self.has_port.load(Relaxed) && op::BY_PORT.contains(&answered.op) {
            let session = &self.requests.session;
            for id in self.nodes_used_by(answered) {
                let live = session.pin(&mut session.tables().nodes, id);
                // If that fails, the file threads keep them.
                let _ = live.and_then(|file| self.file_system_of(&file));
            }
        }
    }

    /// Returns the length of the reply's data.
    pub fn answer_by_port<'a>(&'a self, posted: PortRequest<'a>) -> Result<u32, Fault> {
        if !posted.request.overtakes() {
            self.apply_queue()?;
        }
        self.coherence.watches.end_glance();
        let (request, input) = (posted.request, posted.input);
        let len = self.reply(Route::Port, request, &posted.parts, input, posted.output)?;
        Ok(len.saturating_sub(reply_len(self.version())) as u32)
    }
}
