//! Requests on what a file holds.

use std::io;
use std::sync::Arc;

use rustix::fs::inotify::ReadFlags as Kind;
use rustix::fs::{self, FallocateFlags, SeekFrom};

use super::Call;
use super::describe::flag;
use super::wire::ask::{
    APPEND, DATA_ONLY, FOR_APPENDING, FOR_READING, FOR_WRITING, WITH_ATTRIBUTES,
};
use super::wire::{Request, is, op, port};
use crate::layout::PAGE;
use crate::virtio::fs::host::{Descriptor, is_forbidden};
use crate::virtio::fs::requests::MAX_COPY;
use crate::virtio::fs::{errno, locks};

const MAX_FETCHED: usize = 16;

impl Call<'_, '_> {
    fn offset(&self) -> io::Result<i64> {
        (self.request.offset.try_into()).map_err(|_| errno(libc::EINVAL))
    }

    pub(super) fn read(&mut self) -> io::Result<()> {
        let (file, offset) = (
            self.server.file(self.request.node, FOR_READING)?,
            self.offset()?,
        );
        // Read-ahead asks for whole pages, even at the very end of the range.
        let limit = (i64::MAX - offset) as usize;
        self.reply.value = self.output.read_at(&*file, offset, limit)? as u64;
        Ok(())
    }

    /// Reads small files whole, each into pages of its own.
    pub(super) fn fetch(&mut self) -> io::Result<()> {
        for bit in 0..MAX_FETCHED.min(self.parts.len() / 16) {
            let (node, size) = (self.number()?, self.number()?);
            let room = size.min(port::LEN as u64).next_multiple_of(PAGE) as usize;
            let mut pages = (self.output.split_front(room)).map_err(|_| errno(libc::EINVAL))?;
            // It must not wait for a file system that nobody has asked for.
            let is_local = self.session.tables().nodes.is_local(node);
            let mut read = || pages.read_at(&*self.server.file(node, FOR_READING)?, 0, room);
            let is_whole = is_local && read().is_ok_and(|len| len as u64 == size);
            self.reply.value |= u64::from(is_whole) << bit;
        }
        Ok(())
    }

    pub(super) fn write(&mut self) -> io::Result<()> {
        let node = self.request.node;
        let written = self.write_to_hold();
        let was_made_append_only = written.as_ref().is_err_and(is_forbidden)
            && self.request.has(APPEND)
            && self.server.held(node, FOR_WRITING).is_some();
        if !was_made_append_only {
            return written;
        }
        // The host no longer lets the descriptor gain O_APPEND, so it takes a new one.
        self.window.expect(node, Kind::CLOSE_WRITE);
        self.server.open_hold(node, FOR_APPENDING)?;
        self.write_to_hold()
    }

    fn write_to_hold(&mut self) -> io::Result<()> {
        let (node, offset) = (self.request.node, self.offset()?);
        self.window.expect(node, Kind::MODIFY);
        let (file, appends) = (
            self.server.file(node, FOR_WRITING)?,
            self.request.has(APPEND),
        );
        if !appends {
            file.allow_overwriting()?;
        }
        let mut end = offset as u64;
        loop {
            let at = (!appends).then_some(end as i64);
            let count = self.input.write_at(&*file, at)? as u64;
            (self.reply.value, end) = (self.reply.value + count, end + count);
            // The guest cannot ask for the rest of a queued write, nor hear why it was short.
            match (self.is_queued() && self.input.len() > 0, count) {
                (false, _) => break,
                (true, 0) => return Err(errno(libc::EIO)),
                (true, _) => {}
            }
        }
        self.reply.extra = if appends { fs::tell(&*file)? } else { end };
        if self.reply.extra != end {
            self.server.coherence.watches.spoil(node);
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let file = self.server.held(self.request.node, FOR_WRITING);
        file.map_or(Ok(()), |file| file.flush())
    }

    pub(super) fn fsync(&mut self) -> io::Result<()> {
        let node = self.request.node;
        let file = self.server.any_file(node)?;
        match self.request.has(DATA_ONLY) {
            true => file.sync_data(),
            false => file.sync_all(),
        }?;
        if self.request.has(WITH_ATTRIBUTES) {
            let file = self.session.resolve(node);
            let described = file.and_then(|file| self.describe(&file, file.attr()?, false));
            // Without them the guest only has to ask.
            self.reply.attr = described.unwrap_or_default();
        }
        Ok(())
    }

    pub(super) fn fallocate(&mut self) -> io::Result<()> {
        let request = self.request;
        self.window.expect(request.node, Kind::MODIFY);
        let file = self.server.file(request.node, FOR_WRITING)?;
        let mode = FallocateFlags::from_bits_retain(request.mode);
        self.reply.value = request.size;
        Ok(fs::fallocate(&*file, mode, request.offset, request.size)?)
    }

    /// Of a copy or a clone, which is about to be made.
    pub(super) fn source_and_sink(&mut self) -> io::Result<(Arc<Descriptor>, Arc<Descriptor>)> {
        self.window.expect(self.request.node, Kind::MODIFY);
        let source = self.server.file(self.request.other, FOR_READING)?;
        let sink = self.server.file(self.request.node, FOR_WRITING)?;
        sink.allow_overwriting()?;
        Ok((source, sink))
    }

    pub(super) fn copy(&mut self) -> io::Result<()> {
        let (request, mut from, mut to) = (self.request, self.number()?, self.request.offset);
        let (source, sink) = self.source_and_sink()?;
        let (from, to, len) = (Some(&mut from), Some(&mut to), request.size.min(MAX_COPY));
        self.reply.value = fs::copy_file_range(&*source, from, &*sink, to, len as usize)? as u64;
        Ok(())
    }

    pub(super) fn seek(&mut self) -> io::Result<()> {
        let Request { node, offset, .. } = self.request;
        let from = match self.request.mode as i32 {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            _ => SeekFrom::Hole(offset),
        };
        self.reply.value = fs::seek(&*self.server.file(node, FOR_READING)?, from)?;
        Ok(())
    }

    pub(super) fn tell_if_alone(&mut self) {
        let watches = &self.server.coherence.watches;
        self.reply.flags = flag(is::ALONE, watches.promise_alone(self.request.node));
    }

    pub(super) fn lock(&mut self) -> io::Result<()> {
        let request = locks::Request {
            handle: self.request.other,
            owner: self.number().ok(),
            range: locks::Range {
                start: self.request.offset,
                end: self.request.size,
                kind: self.request.mode as i32,
            },
        };
        if self.request.op == op::LOCK {
            self.tell_if_alone();
            return self.session.set_lock(request);
        }
        let found = self.session.test_lock(request)?;
        (self.reply.value, self.reply.extra) = (found.start, found.end);
        self.reply.attr.mode = found.type_;
        Ok(())
    }
}
