//! Takes a request from the guest's port buffer, if a vCPU's thread may carry it out.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

use vm_memory::ByteValued;

use super::wire::{Reply, Request, ask, op, port};
use super::{Parts, Route, Server, read_parts};
use crate::memory;
use crate::virtio::Fault;
use crate::virtio::buffers::Buffers;

pub struct PortRequest<'a> {
    request: Request,
    parts: Parts,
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
        let (mut input, mut output) = (Buffers::default(), Buffers::default());
        input.append(
            buffer
                .subslice(port::REQUEST, port::DATA - port::REQUEST)
                .ok()?,
        );
        let mut request = Request::default();
        input.read(request.as_mut_slice());
        let parts = read_parts(&request, &mut input).ok()?;
        let room = (request.size as usize).min(port::LEN - port::DATA);
        output.append(buffer.subslice(0, size_of::<Reply>()).ok()?);
        output.append(buffer.subslice(port::DATA, room).ok()?);
        self.stays_local(&request, &parts).then_some(PortRequest {
            request,
            parts,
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
        let is_local = {
            let nodes = &mut session.tables().nodes;
            // GETATTR also checks the file's name.
            let parent =
                (request.op == op::GETATTR).then(|| nodes.get(request.node).ok()?.parent());
            nodes.is_local(request.node) && parent.flatten().is_none_or(|id| nodes.is_local(id))
        };
        is_local
            && op::BY_PORT.contains(&request.op)
            && (request.op != op::LOOKUP || (!request.has(ask::AHEAD) && enters_no_mount()))
    }

    /// Returns the length of the reply's data.
    pub fn answer_by_port<'a>(&'a self, posted: PortRequest<'a>) -> Result<u32, Fault> {
        if !(posted.request.op == op::LIST && posted.request.has(ask::OVERTAKES)) {
            self.apply_queue()?;
        }
        self.coherence.watches.end_glance();
        let (request, input) = (posted.request, Buffers::default());
        let len = self.reply(Route::Port, request, &posted.parts, input, posted.output)?;
        Ok((len - size_of::<Reply>()) as u32)
    }
}
