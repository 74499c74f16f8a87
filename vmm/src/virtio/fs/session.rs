//! What one mount of the share holds: nodes, and open files.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtiofsd::filesystem::{Context, FileSystem, FsOptions, OpenOptions, SetattrValid};
use virtiofsd::fuse::{FileLock, SetattrIn};
use virtiofsd::passthrough::PassthroughFs;

use super::locks::{Locks, Request};
use super::nodes::{Node, Nodes, stale};
use super::watches::Watches;
use super::{Changes, Limits, errno, nobody};
use crate::state::{State, StateError};

/// Others, such as O_PATH and O_TMPFILE, would change what an open does on the host.
pub const OPEN_FLAGS: u32 = (libc::O_ACCMODE | libc::O_TRUNC | libc::O_SYNC) as u32;
const MAX_RETRYING: usize = 1024;

pub struct Session {
    backend: Arc<PassthroughFs>,
    pub nodes: Nodes,
    locks: Locks,
    watches: Watches,
    /// Locks that the guest believes it has, and that have yet to be taken on the host.
    owed: Vec<Request>,
    handles: BTreeMap<u64, Handle>,
    next_handle: u64,
    max_handles: usize,
    /// What the guest's kernel can do, once it has mounted the share.
    capable: Option<FsOptions>,
    /// Guest threads whose open was sent back for a fresh look-up. Linux tries
    /// only once more, so their next one must go through.
    retrying: VecDeque<libc::pid_t>,
}

#[derive(Clone, Copy)]
pub struct Handle {
    pub node: u64,
    /// virtiofsd's numbers.
    pub inode: u64,
    pub inner: u64,
    flags: u32,
}

impl Handle {
    pub fn access(self) -> i32 {
        self.flags as i32 & libc::O_ACCMODE
    }
}

#[derive(Serialize, Deserialize)]
pub struct FsState {
    pub capable: Option<u64>,
    nodes: (u64, Vec<(u64, Node)>),
    next_handle: u64,
    /// Handle, node and open flags.
    handles: Vec<(u64, u64, u32)>,
    pub locks: Vec<Request>,
}

impl State for FsState {
    const KIND: &str = "virtio-fs";
    const VERSION: u16 = 1;
}

impl Session {
    pub fn new(backend: Arc<PassthroughFs>, changes: Arc<Changes>, limits: Limits) -> Self {
        Self {
            nodes: Nodes::new(backend.clone(), limits.nodes, limits.idle_descriptors),
            locks: Locks::new(backend.clone()),
            // Each takes up to four descriptors.
            watches: Watches::new(
                backend.clone(),
                changes,
                limits.idle_descriptors.div_ceil(4),
            ),
            owed: Vec::new(),
            backend,
            handles: BTreeMap::new(),
            next_handle: 0,
            max_handles: limits.handles,
            capable: None,
            retrying: VecDeque::new(),
        }
    }

    pub fn begin(&mut self, capable: FsOptions) -> io::Result<FsOptions> {
        self.end();
        let wanted = self.backend.init(capable)?;
        self.capable = Some(capable);
        let locks = FsOptions::POSIX_LOCKS | FsOptions::FLOCK_LOCKS;
        // The last spares the guest a look at security.capability before each write.
        Ok(wanted | locks | FsOptions::HANDLE_KILLPRIV_V2)
    }

    pub fn end(&mut self) {
        self.locks = Locks::new(self.backend.clone());
        self.owed.clear();
        self.watches.clear();
        self.backend.destroy();
        self.nodes.clear();
        self.handles.clear();
        self.retrying.clear();
        self.capable = None;
    }

    pub fn handle(&self, handle: u64) -> io::Result<Handle> {
        self.handles
            .get(&handle)
            .copied()
            .ok_or_else(|| errno(libc::EBADF))
    }

    pub fn check_room(&self) -> io::Result<()> {
        if self.handles.len() >= self.max_handles {
            return Err(errno(libc::ENFILE));
        }
        Ok(())
    }

    /// Takes over a handle that the backend has opened on a live node.
    pub fn adopt(&mut self, node: u64, inner: Option<u64>, flags: u32) -> io::Result<u64> {
        let inner = inner.ok_or_else(|| errno(libc::EIO))?;
        let inode = self.nodes.resolve(node)?;
        self.nodes.pin(node);
        self.next_handle += 1;
        let flags = flags & !libc::O_TRUNC as u32;
        self.handles.insert(
            self.next_handle,
            Handle {
                node,
                inode,
                inner,
                flags,
            },
        );
        Ok(self.next_handle)
    }

    /// virtiofsd opens only regular files and directories.
    pub fn open(&mut self, node: u64, flags: u32) -> io::Result<u64> {
        self.check_room()?;
        let inode = self.nodes.resolve(node)?;
        let (inner, _) = self.backend.open(nobody(), inode, false, flags)?;
        self.adopt(node, inner, flags)
    }

    /// Opens a file, unless the guest must first learn that the host has changed it.
    pub fn open_fresh(
        &mut self,
        context: Context,
        node: u64,
        flags: u32,
    ) -> io::Result<(u64, OpenOptions)> {
        let may_refuse = !self.end_retry(context);
        let attr = self
            .nodes
            .resolve(node)
            .and_then(|_| self.nodes.verify(node));
        let freshness = &mut self.nodes.get(node)?.freshness;
        let is_current = matches!(&attr, Ok(Some(attr)) if !freshness.is_misinformed(attr));
        if !is_current && may_refuse {
            self.expect_retry(context);
            return Err(stale());
        }
        let mut options = OpenOptions::empty();
        options.set(
            OpenOptions::KEEP_CACHE,
            attr?.is_some_and(|attr| freshness.open(&attr)),
        );
        options.set(
            OpenOptions::NOFLUSH,
            flags as i32 & libc::O_ACCMODE == libc::O_RDONLY,
        );
        if flags as i32 & libc::O_TRUNC != 0 {
            freshness.written();
        }
        Ok((self.open(node, flags)?, options))
    }

    /// Says whether the word at `address` will count the next change to a file, which is just as
    /// it was when `handle` was opened.
    pub fn watch(&mut self, handle: u64, address: u64) -> bool {
        let watched = self.watches.changes.count_at(address) && self.try_watch(handle).is_some();
        if !watched {
            self.watches.remove(handle);
        }
        watched
    }

    fn try_watch(&mut self, handle: u64) -> Option<()> {
        let file = self.handle(handle).ok()?;
        let folder = self.nodes.get(file.node).ok()?.parent()?;
        let inode = self.nodes.resolve(folder).ok()?;
        self.watches.add(handle, file, folder, inode)?;
        // It may have changed before the watch began.
        let attr = self.nodes.verify(file.node).ok()??;
        let freshness = &self.nodes.get(file.node).ok()?.freshness;
        freshness.is_cached(&attr).then_some(())
    }

    /// An open of this thread is about to be refused as stale.
    pub fn expect_retry(&mut self, context: Context) {
        self.retrying.truncate(MAX_RETRYING - 1);
        self.retrying.push_front(context.pid);
    }

    /// Says whether this thread was on its second try, which is now over.
    pub fn end_retry(&mut self, context: Context) -> bool {
        let before = self.retrying.len();
        self.retrying.retain(|&pid| pid != context.pid);
        self.retrying.len() < before
    }

    pub fn release(&mut self, handle: u64) -> io::Result<()> {
        let Handle {
            node, inode, inner, ..
        } = self.handle(handle)?;
        self.handles.remove(&handle);
        self.locks.release(node, handle);
        self.watches.remove(handle);
        self.nodes.unpin(node);
        self.backend
            .release(nobody(), inode, 0, inner, false, false, None)
    }

    pub fn set_lock(&mut self, request: Request) -> io::Result<()> {
        self.locks.set(self.handle(request.handle)?, request)
    }

    pub fn test_lock(&self, request: Request) -> io::Result<FileLock> {
        self.locks.test(self.handle(request.handle)?, request)
    }

    /// The handle, for a change to the file's contents.
    pub fn for_writing(&mut self, handle: u64) -> io::Result<Handle> {
        let handle = self.handle(handle)?;
        self.nodes.get(handle.node)?.freshness.written();
        Ok(handle)
    }

    /// Takes set-user-ID and set-group-ID off a file that an unprivileged process
    /// changes. The host's kernel will not, as the server has CAP_FSETID.
    pub fn drop_privileges(&mut self, node: u64) -> io::Result<()> {
        if privileges(self.nodes.get(node)?.mode) == 0 {
            return Ok(());
        }
        let inode = self.nodes.resolve(node)?;
        let old = self.backend.getattr(nobody(), inode, None)?.0.mode;
        let mode = old & !privileges(old);
        let change = SetattrIn {
            mode,
            ..SetattrIn::default()
        };
        self.backend
            .setattr(nobody(), inode, change, None, SetattrValid::MODE)?;
        self.nodes.get(node)?.mode = mode;
        Ok(())
    }

    pub fn let_go_of_locks(&mut self) {
        let held = self.locks.save();
        for &(mut request) in held.iter().filter(|request| request.owner.is_none()) {
            request.range.kind = libc::F_UNLCK;
            let _ = self.set_lock(request);
        }
        // Record locks end with their descriptors.
        self.locks = Locks::new(self.backend.clone());
        self.owed.extend(held);
    }

    pub fn take_locks(&mut self) -> Result<(), StateError> {
        for request in std::mem::take(&mut self.owed) {
            self.set_lock(request).map_err(|error| {
                let node = self.handle(request.handle).map_or(0, |handle| handle.node);
                let path = self.nodes.path(node).unwrap_or_default();
                StateError::Unavailable(format!(
                    "the guest's lock on {path:?} cannot be taken: {error}"
                ))
            })?;
        }
        Ok(())
    }

    pub fn save(&self) -> Result<FsState, StateError> {
        let handles = || self.handles.iter();
        if handles().any(|(_, handle)| self.nodes.path(handle.node).is_none()) {
            let reason = "the guest has a deleted file open, which could not be opened again; \
                          put such files in a tmpfs";
            return Err(StateError::Unavailable(reason.into()));
        }
        Ok(FsState {
            capable: self.capable.map(|capable| capable.bits()),
            nodes: self.nodes.save(),
            next_handle: self.next_handle,
            locks: [self.locks.save(), self.owed.clone()].concat(),
            handles: handles()
                .map(|(&id, handle)| (id, handle.node, handle.flags))
                .collect(),
        })
    }

    /// Follows [`begin`](Self::begin), if the share was mounted.
    pub fn restore(&mut self, state: FsState) -> Result<(), StateError> {
        let damaged = || StateError::Damaged(FsState::KIND);
        self.nodes.restore(state.nodes).ok_or_else(damaged)?;
        if state.next_handle > u64::MAX / 2 {
            return Err(damaged());
        }
        self.next_handle = state.next_handle;
        for (id, node, flags) in state.handles {
            if id > state.next_handle || self.handles.contains_key(&id) {
                return Err(damaged());
            }
            let opened = self
                .open(node, flags & OPEN_FLAGS & !libc::O_TRUNC as u32)
                .map_err(|error| {
                    let path = self.nodes.path(node).unwrap_or_default();
                    let cause = match error.raw_os_error() {
                        Some(libc::ESTALE) => "it is gone".to_owned(),
                        _ => error.to_string(),
                    };
                    StateError::Unavailable(format!(
                        "cannot open the guest's file {path:?} again: {cause}"
                    ))
                })?;
            let handle = self.handles.remove(&opened).ok_or_else(damaged)?;
            self.handles.insert(id, handle);
        }
        self.owed = state.locks;
        Ok(())
    }
}

/// Set-group-ID without group execution marks a file for locking, and stays.
fn privileges(mode: u32) -> u32 {
    let group = if mode & libc::S_IXGRP != 0 {
        libc::S_ISGID
    } else {
        0
    };
    mode & (libc::S_ISUID | group)
}
