//! The files that the guest has open. All its readers of one share a handle, as do all its writers.

use std::io;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::fs::inotify::ReadFlags as Kind;
use serde::{Deserialize, Serialize};

use super::wire::ask::{FOR_APPENDING, FOR_READING, FOR_WRITING};
use super::{Call, Server};
use crate::sync::lock;
use crate::virtio::fs::host::Descriptor;

/// By node. Each keeps its node pinned.
pub type Holds = foldhash::HashMap<u64, Hold>;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Hold {
    pub has_readers: bool,
    /// Opened at the first read, as most files are in the guest's cache.
    pub reader: Option<u64>,
    pub writer: Option<u64>,
}

fn access(purpose: u32) -> OFlags {
    match purpose {
        FOR_READING => OFlags::RDONLY,
        FOR_APPENDING => OFlags::WRONLY | OFlags::APPEND,
        _ => OFlags::WRONLY,
    }
}

impl Server {
    /// Changes a node's hold, and closes the handle that `change` returns.
    pub(super) fn change_hold(
        &self,
        node: u64,
        change: impl FnOnce(&mut Hold) -> Option<u64>,
    ) -> io::Result<()> {
        let (session, mut holds) = (&self.requests.session, lock(&self.holds));
        if !holds.contains_key(&node) {
            session.tables().nodes.pin(node)?;
        }
        let hold = holds.entry(node).or_default();
        let old = change(hold);
        if !hold.has_readers && hold.writer.is_none() {
            holds.remove(&node);
            session.tables().nodes.unpin(node);
        }
        drop(holds);
        old.map_or(Ok(()), |handle| session.release(handle))
    }

    pub(super) fn open_hold(&self, node: u64, purpose: u32) -> io::Result<()> {
        let handle = self.requests.session.open(node, access(purpose).bits())?;
        self.change_hold(node, |hold| match purpose {
            FOR_WRITING | FOR_APPENDING => hold.writer.replace(handle),
            _ => {
                hold.has_readers = true;
                hold.reader.replace(handle)
            }
        })
    }

    pub(super) fn held(&self, node: u64, purpose: u32) -> Option<Arc<Descriptor>> {
        let hold = *lock(&self.holds).get(&node)?;
        let handle = |id: Option<u64>| self.requests.session.handle(id?).ok();
        // A file that the guest has made is open for both.
        let can_read = || handle(hold.writer).filter(|file| file.access() == libc::O_RDWR);
        let found = match purpose {
            FOR_WRITING | FOR_APPENDING => handle(hold.writer),
            _ => handle(hold.reader).or_else(can_read),
        };
        found.map(|handle| handle.file)
    }

    /// A request may outlast the guest's hold, as a read ahead does.
    pub(super) fn file(&self, node: u64, purpose: u32) -> io::Result<Arc<Descriptor>> {
        if let Some(file) = self.held(node, purpose) {
            return Ok(file);
        }
        let has_readers = || lock(&self.holds).get(&node).is_some_and(|h| h.has_readers);
        if purpose == FOR_READING && has_readers() {
            self.open_hold(node, purpose)?;
        }
        let session = &self.requests.session;
        let open = || {
            let inode = session.resolve(node)?;
            Ok(session.open_file(node, &inode, access(purpose))?.into())
        };
        self.held(node, purpose).map_or_else(open, Ok)
    }

    /// The writers', if there is one: it needs no right to read, and hears of a failed writeback.
    pub(super) fn any_file(&self, node: u64) -> io::Result<Arc<Descriptor>> {
        (self.held(node, FOR_WRITING)).map_or_else(|| self.file(node, FOR_READING), Ok)
    }
}

impl Call<'_, '_> {
    pub(super) fn hold(&mut self) -> io::Result<()> {
        let (server, node) = (self.server, self.request.node);
        let file = self.session.resolve(node)?;
        let had_writer = server.held(node, FOR_WRITING).is_some();
        if self.request.has(FOR_WRITING) {
            self.window.expect(node, Kind::CLOSE_WRITE);
            let appends = self.request.has(FOR_APPENDING);
            server.open_hold(node, if appends { FOR_APPENDING } else { FOR_WRITING })?;
        }
        let rest = match (self.request.has(FOR_READING), self.is_queued()) {
            (false, _) => Ok(()),
            // A network file system makes its cache true at each open.
            (true, false) => server.open_hold(node, FOR_READING),
            (true, true) => server.change_hold(node, |hold| {
                hold.has_readers = true;
                None
            }),
        };
        let rest = rest.and_then(|()| {
            if !self.is_queued() {
                self.reply.attr = self.describe(&file, file.attr()?, false)?;
            }
            Ok(())
        });
        if rest.is_err() && !had_writer {
            server.change_hold(node, |hold| hold.writer.take())?;
        }
        rest
    }

    pub(super) fn release(&mut self) {
        let node = self.request.node;
        // Either fails only if the hold did, which the guest has heard.
        if self.request.has(FOR_WRITING) {
            self.window.expect(node, Kind::CLOSE_WRITE);
            let _ = self.server.change_hold(node, |hold| hold.writer.take());
        }
        if self.request.has(FOR_READING) {
            let _ = self.server.change_hold(node, |hold| {
                hold.has_readers = false;
                hold.reader.take()
            });
        }
    }
}
