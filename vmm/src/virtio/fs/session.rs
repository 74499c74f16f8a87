//! What one mount of the share holds: nodes, and open files.
//!
//! A call to the host may never return, so none is made with the tables locked.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, mem};

use foldhash::HashMap;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use virtiofsd::filesystem::{Context, FsOptions, OpenOptions};
use virtiofsd::fuse::FileLock;

use super::coherence::Watches;
use super::host::{Descriptor, Host, Inode};
use super::locks::{Locks, Quotas, Request};
use super::nodes::{Node, Nodes, Sharing, stale};
use super::{Limits, errno};
use crate::state::{State, StateError};
use crate::sync::lock;

/// Others, such as O_PATH and O_TMPFILE, would change what an open does on the host.
pub const OPEN_FLAGS: u32 = (libc::O_ACCMODE | libc::O_TRUNC | libc::O_SYNC) as u32;
const MAX_RETRYING: usize = 1024;

pub struct Session {
    pub host: Arc<Host>,
    tables: Mutex<Tables>,
    pub watches: Arc<Watches>,
    lock_quotas: Quotas,
    max_handles: usize,
}

pub struct Tables {
    pub nodes: Nodes,
    /// By node.
    locks: BTreeMap<u64, Arc<Mutex<Locks>>>,
    /// Locks that the guest believes it has, and that have yet to be taken on the host.
    owed: Vec<Request>,
    handles: HashMap<u64, Handle>,
    next_handle: u64,
    /// What the guest's kernel can do, once it has mounted the share.
    capable: Option<FsOptions>,
    /// Guest threads whose open was sent back for a fresh look-up. Linux tries
    /// only once more, so their next one must go through.
    retrying: VecDeque<libc::pid_t>,
}

/// The last copy closes the file, which may wait for the host.
#[derive(Clone)]
pub struct Handle {
    pub node: u64,
    pub inode: Arc<Inode>,
    pub file: Arc<Descriptor>,
    flags: u32,
}

impl Handle {
    pub fn access(&self) -> i32 {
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

impl Tables {
    /// Returns a handle for a live node's open file.
    pub fn adopt(&mut self, node: u64, file: &Arc<Descriptor>, flags: u32) -> io::Result<u64> {
        let handle = Handle {
            node,
            file: file.clone(),
            inode: self.nodes.pin(node)?,
            flags: flags & !(libc::O_TRUNC | libc::O_APPEND) as u32,
        };
        self.next_handle += 1;
        self.handles.insert(self.next_handle, handle);
        Ok(self.next_handle)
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
}

impl Session {
    pub fn new(host: Arc<Host>, watches: Arc<Watches>, limits: Limits) -> Self {
        Self {
            tables: Mutex::new(Tables {
                nodes: Nodes::new(limits.nodes, limits.idle_descriptors, watches.clone()),
                locks: BTreeMap::new(),
                owed: Vec::new(),
                handles: HashMap::default(),
                next_handle: 0,
                capable: None,
                retrying: VecDeque::new(),
            }),
            watches,
            lock_quotas: Quotas::default(),
            host,
            max_handles: limits.handles,
        }
    }

    /// A node that is not pinned may have lost its descriptor by the next call.
    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        let mut tables = lock(&self.tables);
        tables.nodes.trim();
        tables
    }

    pub fn begin(&self, capable: FsOptions) -> io::Result<FsOptions> {
        self.end();
        let root = self.host.root()?;
        let mut tables = self.tables();
        tables.nodes.clear(Some(root.into()));
        tables.capable = Some(capable);
        let listings = FsOptions::DO_READDIRPLUS | FsOptions::READDIRPLUS_AUTO;
        let acls = FsOptions::POSIX_ACL | FsOptions::DONT_MASK | FsOptions::SETXATTR_EXT;
        let locks = FsOptions::POSIX_LOCKS | FsOptions::FLOCK_LOCKS;
        // The last spares the guest a look at security.capability before each write.
        Ok(listings | acls | locks | FsOptions::HANDLE_KILLPRIV_V2)
    }

    pub fn end(&self) {
        self.watches.restart(self.watches.clock());
        let mut tables = self.tables();
        tables.locks.clear();
        tables.owed.clear();
        tables.nodes.clear(None);
        tables.handles.clear();
        tables.retrying.clear();
        tables.capable = None;
    }

    pub fn handle(&self, handle: u64) -> io::Result<Handle> {
        let found = self.tables().handles.get(&handle).cloned();
        found.ok_or_else(|| errno(libc::EBADF))
    }

    pub fn check_room(&self) -> io::Result<()> {
        if self.tables().handles.len() >= self.max_handles {
            return Err(errno(libc::ENFILE));
        }
        Ok(())
    }

    pub fn open(&self, node: u64, flags: u32) -> io::Result<u64> {
        self.check_room()?;
        let inode = self.resolve(node)?;
        let file = self.open_file(node, &inode, OFlags::from_bits_retain(flags))?;
        self.tables().adopt(node, &file.into(), flags)
    }

    pub fn open_file(&self, node: u64, inode: &Inode, flags: OFlags) -> io::Result<Descriptor> {
        self.watches.open_own(node, || self.host.open(inode, flags))
    }

    /// Opens a file, unless the guest must first learn that the host has changed it.
    pub fn open_fresh(
        &self,
        context: Context,
        node: u64,
        flags: u32,
    ) -> io::Result<(u64, OpenOptions)> {
        let attr = self.resolve(node).and_then(|file| self.verify(&file));
        let mut tables = self.tables();
        let may_refuse = !tables.end_retry(context);
        let freshness = &mut tables.nodes.get(node)?.freshness;
        let is_current = matches!(&attr, Ok(Some(attr)) if !freshness.is_misinformed(attr));
        if !is_current && may_refuse {
            tables.expect_retry(context);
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
        drop(tables);
        Ok((self.open(node, flags)?, options))
    }

    pub fn release(&self, handle: u64) -> io::Result<()> {
        let mut tables = self.tables();
        let file = tables.handles.remove(&handle);
        let file = file.ok_or_else(|| errno(libc::EBADF))?;
        let has_locks = tables.locks.contains_key(&file.node);
        drop(tables);
        if has_locks {
            self.with_locks(file.node, |locks| lock(locks).release(handle));
        }
        drop(file.file);
        self.tables().nodes.unpin(file.node);
        Ok(())
    }

    pub fn set_lock(&self, request: Request) -> io::Result<()> {
        let file = self.handle(request.handle)?;
        self.with_locks(file.node, |locks| lock(locks).set(self, &file, request))
    }

    /// None where that could mean waiting for a file system, or for a thread that does.
    pub fn set_lock_at_once(&self, request: Request) -> Option<io::Result<()>> {
        let file = self.handle(request.handle).ok()?;
        if self.tables().nodes.file_system_of(file.node)?.sharing == Sharing::Remote {
            return None;
        }
        self.with_locks(file.node, |locks| {
            let mut locks = locks.try_lock().ok()?;
            let must_open = |owner| locks.must_open(owner, request.range.kind);
            (!request.owner.is_some_and(must_open)).then(|| locks.set(self, &file, request))
        })
    }

    pub fn test_lock(&self, request: Request) -> io::Result<FileLock> {
        let file = self.handle(request.handle)?;
        self.with_locks(file.node, |locks| lock(locks).test(&file, request))
    }

    fn with_locks<T>(&self, node: u64, change: impl FnOnce(&Mutex<Locks>) -> T) -> T {
        let new = || Arc::new(Locks::new(self.lock_quotas.clone()).into());
        let shared = self.tables().locks.entry(node).or_insert_with(new).clone();
        let result = change(&shared);
        let mut tables = self.tables();
        drop(shared);
        // Another thread that has them may be about to add one.
        let unused = tables.locks.get_mut(&node).and_then(Arc::get_mut);
        if unused.is_some_and(|locks| lock(locks).is_empty()) {
            tables.locks.remove(&node);
        }
        result
    }

    /// The handle, for a change to the file's contents.
    pub fn for_writing(&self, handle: u64) -> io::Result<Handle> {
        let handle = self.handle(handle)?;
        self.tables().nodes.get(handle.node)?.freshness.written();
        Ok(handle)
    }

    /// Takes set-user-ID and set-group-ID off a file that an unprivileged process
    /// changes. The host's kernel will not, as the server has CAP_FSETID.
    pub fn drop_privileges(&self, node: u64) -> io::Result<()> {
        if privileges(self.tables().nodes.get(node)?.mode) == 0 {
            return Ok(());
        }
        let file = self.resolve(node)?;
        let old = file.attr()?.mode;
        let mode = old & !privileges(old);
        self.host.chmod(&file, mode)?;
        self.tables().nodes.get(node)?.mode = mode;
        Ok(())
    }

    fn held_locks(&self) -> Vec<Request> {
        let files: Vec<_> = self.tables().locks.values().cloned().collect();
        files.iter().flat_map(|file| lock(file).save()).collect()
    }

    pub fn let_go_of_locks(&self) {
        let held = self.held_locks();
        for &(mut request) in held.iter().filter(|request| request.owner.is_none()) {
            request.range.kind = libc::F_UNLCK;
            // The successor waits for a lock that stays, and it ends with this VM.
            let _ = self.set_lock(request);
        }
        // Record locks end with their descriptors.
        let files = mem::take(&mut self.tables().locks);
        drop(files);
        self.tables().owed.extend(held);
    }

    /// After a failure, the next call goes on with the lock that was refused.
    pub fn take_locks(&self) -> Result<(), StateError> {
        loop {
            let Some(request) = self.tables().owed.pop() else {
                return Ok(());
            };
            if let Err(error) = self.set_lock(request) {
                self.tables().owed.push(request);
                let node = self.handle(request.handle).map_or(0, |handle| handle.node);
                let path = self.tables().nodes.path(node).unwrap_or_default();
                return Err(StateError::Unavailable(format!(
                    "the guest's lock on {path:?} cannot be taken: {error}"
                )));
            }
        }
    }

    /// Whether these open files could be opened again.
    pub fn check_names(&self, mut nodes: impl Iterator<Item = u64>) -> Result<(), StateError> {
        let tables = self.tables();
        if nodes.any(|node| tables.nodes.path(node).is_none()) {
            let reason = "the guest has a deleted file open, which could not be opened again; \
                          put such files in a tmpfs";
            return Err(StateError::Unavailable(reason.into()));
        }
        Ok(())
    }

    pub fn cannot_reopen(&self, node: u64, error: &io::Error) -> StateError {
        let path = self.tables().nodes.path(node).unwrap_or_default();
        let cause = match error.raw_os_error() {
            Some(libc::ESTALE) => "it is gone".to_owned(),
            _ => error.to_string(),
        };
        StateError::Unavailable(format!(
            "cannot open the guest's file {path:?} again: {cause}"
        ))
    }

    /// The caller saves the contents of the nodes in `deleted`.
    pub fn save(&self, deleted: &[u64]) -> Result<FsState, StateError> {
        let open = Vec::from_iter(self.tables().handles.values().map(|handle| handle.node));
        self.check_names(open.into_iter().filter(|node| !deleted.contains(node)))?;
        let (held, tables) = (self.held_locks(), self.tables());
        let handles = tables.handles.iter();
        let mut handles = Vec::from_iter(handles.map(|(&id, open)| (id, open.node, open.flags)));
        handles.sort_unstable();
        Ok(FsState {
            capable: tables.capable.map(|capable| capable.bits()),
            nodes: tables.nodes.save(),
            next_handle: tables.next_handle,
            locks: [held, tables.owed.clone()].concat(),
            handles,
        })
    }

    /// Follows [`begin`](Self::begin), if the share was mounted. `make_deleted` runs once the nodes
    /// are there, and before any is opened.
    pub fn restore<T>(
        &self,
        state: FsState,
        make_deleted: impl FnOnce() -> Result<T, StateError>,
    ) -> Result<T, StateError> {
        let damaged = || StateError::Damaged(FsState::KIND);
        let restored = self.tables().nodes.restore(state.nodes);
        if restored.is_none() || state.next_handle > u64::MAX / 2 {
            return Err(damaged());
        }
        self.tables().next_handle = state.next_handle;
        let deleted = make_deleted()?;
        for (id, node, flags) in state.handles {
            if id > state.next_handle || self.handle(id).is_ok() {
                return Err(damaged());
            }
            let flags = flags & OPEN_FLAGS & !libc::O_TRUNC as u32 | libc::O_APPEND as u32;
            let opened = self
                .open(node, flags)
                .map_err(|error| self.cannot_reopen(node, &error))?;
            let handles = &mut self.tables().handles;
            let handle = handles.remove(&opened).ok_or_else(damaged)?;
            handles.insert(id, handle);
        }
        self.tables().owed = state.locks;
        Ok(deleted)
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
