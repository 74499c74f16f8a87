//! The guest's file locks, taken on the host so that they bind other VMs and the
//! host's processes too. Nothing waits here: X-LibOS asks again.
//!
//! A `flock` belongs to an open file, which has a descriptor here already. A
//! record lock belongs to a process of the guest, so each gets a descriptor of
//! its own and takes open file description locks on that.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use virtiofsd::fuse::{FileLock, LK_FLOCK, LkIn};

use super::errno;
use super::host::Descriptor;
use super::quota::{Claim, Quota};
use super::session::{Handle, Session};
use crate::error::os_result;

/// The host's kernel charges the memory of a lock to no cgroup.
pub const MAX_RANGES: usize = 8192;
const MAX_OWNERS: usize = 1024;
/// Owners that hold nothing keep their descriptor, for their next lock.
const MAX_IDLE_OWNERS: usize = 256;
const END: u64 = i64::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub handle: u64,
    /// None for `flock`.
    pub owner: Option<u64>,
    pub range: Range,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub start: u64,
    /// Inclusive.
    pub end: u64,
    /// F_RDLCK, F_WRLCK or F_UNLCK.
    pub kind: i32,
}

impl From<LkIn> for Request {
    fn from(
        LkIn {
            fh,
            owner,
            lk,
            lk_flags,
            ..
        }: LkIn,
    ) -> Self {
        Self {
            handle: fh,
            owner: (lk_flags & LK_FLOCK == 0).then_some(owner),
            range: Range {
                start: lk.start,
                end: lk.end,
                kind: lk.type_ as i32,
            },
        }
    }
}

/// The limits on the locks of all files together.
#[derive(Clone)]
pub struct Quotas {
    ranges: Quota,
    flocks: Quota,
    owners: Quota,
    idle_owners: Quota,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            ranges: Quota::new(MAX_RANGES),
            flocks: Quota::new(MAX_RANGES),
            owners: Quota::new(MAX_OWNERS),
            idle_owners: Quota::new(MAX_IDLE_OWNERS),
        }
    }
}

/// Those on one file.
pub struct Locks {
    quotas: Quotas,
    /// By the guest's number for the owner.
    owners: BTreeMap<u64, Owner>,
    /// By handle.
    flocks: BTreeMap<u64, (Range, Claim)>,
}

struct Owner {
    file: Descriptor,
    access: i32,
    /// The handle that it used last. A process that closes a file loses its locks
    /// on it, so the owner ends with this handle.
    handle: u64,
    held: Vec<Range>,
    ranges: Claim,
    busy: Claim,
    idle: Claim,
}

impl Owner {
    /// Says whether it may stay.
    fn settle_claims(&mut self) -> bool {
        let is_idle = self.held.is_empty();
        self.ranges.resize(self.held.len())
            && self.busy.resize((!is_idle).into())
            && self.idle.resize(is_idle.into())
    }
}

impl Locks {
    pub fn new(quotas: Quotas) -> Self {
        Self {
            quotas,
            owners: BTreeMap::new(),
            flocks: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.flocks.is_empty()
    }

    /// Takes, changes or drops a lock, or fails with EAGAIN.
    pub fn set(
        &mut self,
        session: &Session,
        file: &Handle,
        Request {
            handle,
            owner,
            range,
        }: Request,
    ) -> io::Result<()> {
        let Some(key) = owner else {
            return self.flock(file, handle, range);
        };
        let mut lock = range.to_flock()?;
        let old = self.owners.get(&key).map_or(&[][..], |owner| &owner.held);
        if old.is_empty() && range.kind == libc::F_UNLCK {
            return Ok(());
        }
        let held = range.laid_over(old);
        let owner = self.owner(session, key, file, handle, range.kind)?;
        let most = held.len().max(owner.held.len());
        let result = match owner.ranges.resize(most) && owner.busy.resize(1) {
            true => control(&owner.file, libc::F_OFD_SETLK, &mut lock),
            false => Err(errno(libc::ENOLCK)),
        };
        if result.is_ok() {
            (owner.held, owner.handle) = (held, handle);
        }
        if !owner.settle_claims() {
            self.owners.remove(&key);
        }
        result
    }

    /// Whether the owner's file has yet to be opened for this kind of lock.
    pub fn must_open(&self, key: u64, kind: i32) -> bool {
        let is_ready = |owner: &Owner| allows(owner.access, kind);
        kind != libc::F_UNLCK && !self.owners.get(&key).is_some_and(is_ready)
    }

    /// An owner whose descriptor is open for this kind of lock.
    fn owner(
        &mut self,
        session: &Session,
        key: u64,
        file: &Handle,
        handle: u64,
        kind: i32,
    ) -> io::Result<&mut Owner> {
        if !allows(file.access(), kind) {
            return Err(errno(libc::EBADF));
        }
        if self.must_open(key, kind) {
            // Not for writing unless the guest has it so: that would copy it up in an overlay.
            let open = |access: i32| {
                let flags = OFlags::from_bits_retain(access as u32) | OFlags::APPEND;
                (session.open_file(file.node, &file.inode, flags)).map(|new| (new, access))
            };
            let (new, access) = match file.access() {
                libc::O_RDONLY => open(libc::O_RDONLY),
                access => open(libc::O_RDWR).or_else(|_| open(access)),
            }?;
            match self.owners.get_mut(&key) {
                Some(owner) => {
                    // An owner that could only read has only read locks, which both can hold.
                    for range in &owner.held {
                        control(&new, libc::F_OFD_SETLK, &mut range.to_flock()?)?;
                    }
                    (owner.file, owner.access, owner.handle) = (new, access, handle);
                }
                None => {
                    let owner = Owner {
                        file: new,
                        access,
                        handle,
                        held: Vec::new(),
                        ranges: self.quotas.ranges.empty_claim(),
                        busy: self.quotas.owners.empty_claim(),
                        idle: self.quotas.idle_owners.empty_claim(),
                    };
                    self.owners.insert(key, owner);
                }
            }
        }
        self.owners.get_mut(&key).ok_or_else(|| errno(libc::ENOLCK))
    }

    fn flock(&mut self, file: &Handle, handle: u64, range: Range) -> io::Result<()> {
        let operation = match range.kind {
            libc::F_RDLCK => libc::LOCK_SH,
            libc::F_WRLCK => libc::LOCK_EX,
            libc::F_UNLCK => libc::LOCK_UN,
            _ => return Err(errno(libc::EINVAL)),
        };
        self.flocks.remove(&handle);
        let mut claim = self.quotas.flocks.empty_claim();
        if range.kind != libc::F_UNLCK && !claim.resize(1) {
            return Err(errno(libc::ENOLCK));
        }
        // SAFETY: flock takes no pointer.
        os_result(unsafe { libc::flock(file.file.as_raw_fd(), operation | libc::LOCK_NB) })?;
        if range.kind != libc::F_UNLCK {
            self.flocks.insert(handle, (range, claim));
        }
        Ok(())
    }

    /// A record lock that is in the way, or one of the kind F_UNLCK.
    pub fn test(&self, file: &Handle, request: Request) -> io::Result<FileLock> {
        let mut lock = request.range.to_flock()?;
        let owner = request.owner.and_then(|owner| self.owners.get(&owner));
        let asker = owner.map_or(&*file.file, |owner| &owner.file);
        control(asker, libc::F_OFD_GETLK, &mut lock)?;
        Ok(FileLock {
            start: lock.l_start as u64,
            end: if lock.l_len == 0 {
                END
            } else {
                (lock.l_start + (lock.l_len - 1)) as u64
            },
            type_: lock.l_type as u32,
            // The holder has no PID in the guest.
            pid: 0,
        })
    }

    pub fn release(&mut self, handle: u64) {
        self.flocks.remove(&handle);
        self.owners.retain(|_, owner| owner.handle != handle);
    }

    /// The requests that would take every lock again.
    pub fn save(&self) -> Vec<Request> {
        let flocks = self.flocks.iter().map(|(&handle, &(range, _))| Request {
            handle,
            owner: None,
            range,
        });
        let records = self.owners.iter().flat_map(|(&id, owner)| {
            let (handle, held) = (owner.handle, &owner.held);
            held.iter().map(move |&range| Request {
                handle,
                owner: Some(id),
                range,
            })
        });
        flocks.chain(records).collect()
    }
}

impl Range {
    fn to_flock(self) -> io::Result<libc::flock> {
        let is_kind = matches!(self.kind, libc::F_RDLCK | libc::F_WRLCK | libc::F_UNLCK);
        if !is_kind || self.start > self.end || self.end > END {
            return Err(errno(libc::EINVAL));
        }
        Ok(libc::flock {
            l_type: self.kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: self.start as i64,
            l_len: if self.end == END {
                0
            } else {
                (self.end - self.start + 1) as i64
            },
            l_pid: 0,
        })
    }

    /// What an owner holds after this request, split and joined as the kernel does it.
    fn laid_over(mut self, held: &[Range]) -> Vec<Range> {
        let mut result = Vec::with_capacity(held.len() + 2);
        for &old in held {
            if old.kind == self.kind && old.start <= self.end + 1 && self.start <= old.end + 1 {
                (self.start, self.end) = (self.start.min(old.start), self.end.max(old.end));
                continue;
            }
            if old.start < self.start {
                result.push(Range {
                    end: old.end.min(self.start - 1),
                    ..old
                });
            }
            if old.end > self.end {
                result.push(Range {
                    start: old.start.max(self.end + 1),
                    ..old
                });
            }
        }
        result.extend(Some(self).filter(|range| range.kind != libc::F_UNLCK));
        result
    }
}

fn allows(access: i32, kind: i32) -> bool {
    !matches!(
        (access, kind),
        (libc::O_WRONLY, libc::F_RDLCK) | (libc::O_RDONLY, libc::F_WRLCK)
    )
}

fn control(file: &Descriptor, command: i32, lock: &mut libc::flock) -> io::Result<()> {
    // SAFETY: both lock commands take a pointer to one flock.
    os_result(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut *lock) }).map(drop)
}
