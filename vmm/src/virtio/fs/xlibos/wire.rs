//! X-LibOS's requests and their replies. `fs/sharefs/protocol.h`, in the kernel series, says what
//! each field means. Snapshots hold kernels that speak this, so it only ever grows.

use std::mem::offset_of;

use vm_memory::ByteValued;

pub const VERSION: u32 = 3;
pub const VERSIONS: std::ops::RangeInclusive<u32> = 1..=VERSION;

/// They lie beyond FUSE's opcodes, in the same place of a request.
pub mod op {
    pub const HELLO: u32 = 0x5810;
    pub const NOTHING: u32 = 0x5811;
    pub const LOOKUP: u32 = 0x5812;
    pub const GETATTR: u32 = 0x5813;
    pub const SETATTR: u32 = 0x5814;
    pub const FORGET: u32 = 0x5815;
    pub const MAKE: u32 = 0x5816;
    pub const LINK: u32 = 0x5817;
    pub const UNLINK: u32 = 0x5818;
    pub const RENAME: u32 = 0x5819;
    pub const HOLD: u32 = 0x581a;
    pub const RELEASE: u32 = 0x581b;
    pub const OPEN: u32 = 0x581c;
    pub const CLOSE: u32 = 0x581d;
    pub const READ: u32 = 0x581e;
    pub const WRITE: u32 = 0x581f;
    pub const FLUSH: u32 = 0x5820;
    pub const FSYNC: u32 = 0x5821;
    pub const SYNCFS: u32 = 0x5822;
    pub const FALLOCATE: u32 = 0x5823;
    pub const COPY: u32 = 0x5824;
    pub const SEEK: u32 = 0x5825;
    pub const STATFS: u32 = 0x5826;
    pub const READLINK: u32 = 0x5827;
    pub const LIST: u32 = 0x5828;
    pub const GETXATTR: u32 = 0x5829;
    pub const SETXATTR: u32 = 0x582a;
    pub const LISTXATTR: u32 = 0x582b;
    pub const REMOVEXATTR: u32 = 0x582c;
    pub const LOCK: u32 = 0x582d;
    pub const TEST_LOCK: u32 = 0x582e;
    pub const SUBSCRIBE: u32 = 0x582f;
    pub const MAP: u32 = 0x5830;
    pub const UNMAP: u32 = 0x5831;
    pub const TOUCH: u32 = 0x5832;
    pub const WAKE: u32 = 0x5833;
    pub const CLONE: u32 = 0x5834;
    pub const GETFLAGS: u32 = 0x5835;
    pub const SETFLAGS: u32 = 0x5836;
    pub const EXTENTS: u32 = 0x5837;
    pub const FETCH: u32 = 0x5838;

    pub const ALL: std::ops::RangeInclusive<u32> = HELLO..=FETCH;
    /// Those that need no reply.
    pub const QUEUED: [u32; 15] = [
        NOTHING, SETATTR, FORGET, MAKE, LINK, UNLINK, RENAME, HOLD, RELEASE, CLOSE, WRITE, UNMAP,
        TOUCH, WAKE, LOCK,
    ];
    /// Those that a vCPU's thread may carry out.
    pub const BY_PORT: [u32; 20] = [
        NOTHING, LOOKUP, GETATTR, SETATTR, MAKE, LINK, UNLINK, RENAME, HOLD, OPEN, READ, STATFS,
        READLINK, LIST, GETXATTR, LISTXATTR, LOCK, TEST_LOCK, FETCH, WRITE,
    ];
}

/// The flags of requests.
pub mod ask {
    pub const FOR_READING: u32 = 1 << 0;
    pub const FOR_WRITING: u32 = 1 << 1;
    pub const WITH_XATTRS: u32 = 1 << 2;
    pub const REFERENCE: u32 = 1 << 3;
    pub const AHEAD: u32 = 1 << 4;
    pub const MAY_GLANCE: u32 = 1 << 5;
    pub const FOR_APPENDING: u32 = 1 << 6;
    pub const ANY_SIZE: u32 = 1 << 7;
    pub const LAST_USE: u32 = 1 << 0;
    pub const OVERTAKES: u32 = 1 << 0;
    pub const PASSES_LOCKS: u32 = 1 << 1;
    pub const APPEND: u32 = 1 << 0;
    pub const DATA_ONLY: u32 = 1 << 0;
    pub const WITH_ATTRIBUTES: u32 = 1 << 1;
    pub const WITH_TRUSTED: u32 = 1 << 0;
    pub const DROP_PRIVILEGES: u32 = 1 << 31;
}

/// The flags of attributes, and those of a listing, a look-up and a lock.
pub mod is {
    pub const MOUNT: u32 = 1 << 0;
    pub const LOCAL: u32 = 1 << 1;
    pub const WATCHED: u32 = 1 << 2;
    pub const QUEUEABLE: u32 = 1 << 3;
    pub const PRIVATE: u32 = 1 << 4;
    pub const RECENT: u32 = 1 << 5;
    pub const XATTRS_KNOWN: u32 = 1 << 6;
    pub const PLAIN: u32 = 1 << 7;
    pub const BARE: u32 = 1 << 8;
    pub const EMPTY: u32 = 1 << 9;
    pub const GLANCED: u32 = 1 << 10;
    pub const LAST: u32 = 1 << 0;
    pub const CROWDED: u32 = 1 << 0;
    pub const ALONE: u32 = 1 << 0;
}

/// The layout of the request port's buffer. The reply is at its start.
pub mod port {
    pub const REQUEST: usize = 256;
    pub const DATA: usize = 4096;
    pub const LEN: usize = crate::virtio::fs::coherence::page::PORT_LEN as usize;
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Request {
    pub len: u32,
    pub op: u32,
    pub flags: u32,
    pub mode: u32,
    pub node: u64,
    pub other: u64,
    pub offset: u64,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub group: u32,
    pub umask: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Attr {
    pub node: u64,
    pub ino: u64,
    pub size: u64,
    pub blocks: u64,
    pub quiet_since: u64,
    /// Of the last access, modification and change.
    pub seconds: [u64; 3],
    pub nanoseconds: [u32; 3],
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
    pub blksize: u32,
    pub flags: u32,
    pub lease: u32,
    pub late_error: u32,
    /// From version 2 on.
    pub birth: u64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Reply {
    pub error: u32,
    pub flags: u32,
    pub value: u64,
    pub extra: u64,
    pub attr: Attr,
}

// SAFETY: it holds only numbers, without padding.
unsafe impl ByteValued for Request {}
// SAFETY: the same.
unsafe impl ByteValued for Attr {}
// SAFETY: the same.
unsafe impl ByteValued for Reply {}

pub const REQUEST_LEN: usize = size_of::<Request>();
const _: () = assert!(REQUEST_LEN == 64 && size_of::<Attr>() == 120 && size_of::<Reply>() == 144);

/// How much of an `Attr` a guest of this version has room for.
pub fn attr_len(version: u32) -> usize {
    match version {
        1 => offset_of!(Attr, birth),
        _ => size_of::<Attr>(),
    }
}

pub fn reply_len(version: u32) -> usize {
    offset_of!(Reply, attr) + attr_len(version)
}

impl Request {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether the port may leave the queue as it is.
    pub fn overtakes(&self) -> bool {
        match self.op {
            op::LIST => self.has(ask::OVERTAKES),
            op::NOTHING | op::WRITE | op::LOCK => self.has(ask::PASSES_LOCKS),
            _ => false,
        }
    }
}
