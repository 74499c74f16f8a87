//! The file server's descriptors, and the calls that make them.
//!
//! A name is only ever one component below a descriptor, and no symbolic link is followed.

use std::cell::Cell;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags, fcntl_getfl,
    fcntl_setfl, openat, statx,
};
use rustix::path::DecInt;
use virtiofsd::fuse::{ATTR_SUBMOUNT, Attr};

use super::errno;
use super::quota::{Claim, Quota};
use crate::error::os_result;

const PLACE_ONLY: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW);

/// It counts towards the server's limit.
pub struct Descriptor {
    file: File,
    /// The host would open it only with `O_APPEND`.
    must_append: bool,
    _claim: Claim,
}

impl Deref for Descriptor {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// No other file has it while this one is held.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    inode: u64,
    /// The device, and the mount: one file may be read-only in one place and not in another.
    place: (u32, u32, u64),
}

impl Identity {
    pub fn is_beside(&self, other: &Self) -> bool {
        self.place == other.place
    }
}

/// A file of any kind, held without being opened.
pub struct Inode {
    pub fd: Descriptor,
    pub identity: Identity,
    pub kind: FileType,
    pub is_mount_root: bool,
    /// It is immutable, or can only be appended to.
    pub is_fixed: bool,
    /// FUSE's attributes have no place for it. It changes when an overlay copies the file up.
    birth: AtomicU64,
}

/// A regular file with one name, of which the server has no descriptor.
pub struct PlainFile {
    pub identity: Identity,
    pub attr: Attr,
    pub birth: u64,
}

pub struct Host {
    root: PathBuf,
    /// /proc/self/fd. The calls that refuse an `O_PATH` descriptor take its name in there.
    proc_fds: File,
    descriptors: Quota,
    /// Tells it from any other in this process.
    serial: u64,
}

impl Host {
    pub fn new(root: PathBuf, proc_fds: File, max_descriptors: usize) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            serial: SERIALS.fetch_add(1, Relaxed),
            root,
            proc_fds,
            descriptors: Quota::new(max_descriptors),
        })
    }

    /// The limit is checked first, so that reaching it creates no file.
    fn count(&self, open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Descriptor> {
        let mut claim = self.descriptors.empty_claim();
        if !claim.resize(1) {
            return Err(errno(libc::ENFILE));
        }
        Ok(Descriptor {
            file: open()?.into(),
            must_append: false,
            _claim: claim,
        })
    }

    fn open_at(&self, dir: impl AsFd, name: &CStr, flags: OFlags) -> io::Result<Descriptor> {
        self.count(|| openat(dir, name, flags | OFlags::CLOEXEC, Mode::empty()))
    }

    pub fn root(&self) -> io::Result<Inode> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = self.count(|| openat(CWD, &self.root, flags, Mode::empty()))?;
        Ok(Inode::of(fd)?.0)
    }

    pub fn lookup(&self, parent: &Inode, name: &CStr) -> io::Result<(Inode, Attr)> {
        let (inode, mut attr) = Inode::of(self.open_at(&parent.fd, name, PLACE_ONLY)?)?;
        attr.flags = parent.flags_of(&inode);
        Ok((inode, attr))
    }

    /// Holds the file that `file` has open, whatever has become of its name.
    pub fn hold(&self, file: &Descriptor) -> io::Result<(Inode, Attr)> {
        Inode::of(self.open_at(&self.proc_fds, file.name().as_c_str(), OFlags::PATH)?)
    }

    /// Opens only regular files and directories. Any other could block, or reach a device.
    ///
    /// `APPEND` is used only if the file is append-only, since writers share descriptors.
    pub fn open(&self, inode: &Inode, flags: OFlags) -> io::Result<Descriptor> {
        if !matches!(inode.kind, FileType::RegularFile | FileType::Directory) {
            return Err(errno(libc::EBADF));
        }
        let open = |flags| self.open_at(&self.proc_fds, inode.fd.name().as_c_str(), flags);
        match open(flags - OFlags::APPEND) {
            Err(error) if is_forbidden(&error) && flags.contains(OFlags::APPEND) => {
                Ok(Descriptor {
                    must_append: true,
                    ..open(flags)?
                })
            }
            opened => opened,
        }
    }

    /// For listing. That is shorter than the way through /proc, but needs the right to search it too.
    pub fn open_directory(&self, inode: &Inode) -> io::Result<Descriptor> {
        (self.open_at(&inode.fd, c".", OFlags::DIRECTORY))
            .or_else(|_| self.open(inode, OFlags::DIRECTORY))
    }

    /// Without a name, the new file has none until it is linked.
    pub fn create(
        &self,
        parent: &Inode,
        name: Option<&CStr>,
        flags: OFlags,
        mode: Mode,
    ) -> io::Result<Descriptor> {
        let (name, making) = match name {
            Some(name) => (name, OFlags::CREATE | OFlags::EXCL),
            None => (c".", OFlags::TMPFILE),
        };
        self.count(|| openat(&parent.fd, name, flags | making | OFlags::CLOEXEC, mode))
    }

    /// A directory and a name that lead to the inode itself, even if that is a symbolic link.
    pub fn path_of(&self, inode: &Inode) -> (&File, DecInt) {
        (&self.proc_fds, inode.fd.name())
    }

    /// The same, for a call that takes no directory. The thread's working directory is its own.
    pub fn relative_path_of(&self, file: &Descriptor) -> io::Result<DecInt> {
        thread_local!(static ENTERED: Cell<u64> = const { Cell::new(0) });
        if ENTERED.get() != self.serial {
            rustix::process::fchdir(&self.proc_fds)?;
            ENTERED.set(self.serial);
        }
        Ok(file.name())
    }
}

impl Descriptor {
    /// A network file system reports a failed write at any close.
    pub fn flush(&self) -> io::Result<()> {
        let copy = rustix::io::dup(self)?;
        // SAFETY: nothing else has the copy.
        os_result(unsafe { libc::close(copy.into_raw_fd()) }).map(drop)
    }

    /// Must precede a write at an offset, which `O_APPEND` would send to the end. The host's kernel
    /// refuses for as long as the file is append-only.
    pub fn allow_overwriting(&self) -> io::Result<()> {
        if self.must_append {
            fcntl_setfl(self, fcntl_getfl(self)? - OFlags::APPEND)?;
        }
        Ok(())
    }

    fn name(&self) -> DecInt {
        DecInt::from_fd(&self.file)
    }
}

impl Inode {
    fn of(fd: Descriptor) -> io::Result<(Self, Attr)> {
        let status = examine(&fd, c"")?;
        let has = |flags| status.stx_attributes.intersects(flags);
        let inode = Self {
            fd,
            identity: identity(&status),
            kind: FileType::from_raw_mode(status.stx_mode.into()),
            is_mount_root: has(StatxAttributes::MOUNT_ROOT),
            is_fixed: has(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND),
            birth: birth(&status).into(),
        };
        Ok((inode, attr(&status)))
    }

    pub fn attr(&self) -> io::Result<Attr> {
        Ok(self.note(&examine(&self.fd, c"")?))
    }

    /// As of when its attributes were last read.
    pub fn birth(&self) -> u64 {
        self.birth.load(Relaxed)
    }

    fn note(&self, status: &Statx) -> Attr {
        self.birth.store(birth(status), Relaxed);
        attr(status)
    }

    /// Those of `child`, if `name` in this directory still leads to it.
    pub fn attr_of(&self, name: &CStr, child: &Inode) -> Option<Attr> {
        let status = examine(&self.fd, name).ok()?;
        (identity(&status) == child.identity).then(|| Attr {
            flags: self.flags_of(child),
            ..child.note(&status)
        })
    }

    /// What `name` in this directory leads to, if that is a regular file with no other name.
    pub fn plain_file(&self, name: &CStr) -> io::Result<Option<PlainFile>> {
        let status = examine(&self.fd, name)?;
        let is_plain = FileType::from_raw_mode(status.stx_mode.into()).is_file()
            && status.stx_nlink == 1
            && status.stx_mnt_id == self.identity.place.2;
        Ok(is_plain.then(|| PlainFile {
            identity: identity(&status),
            attr: attr(&status),
            birth: birth(&status),
        }))
    }

    /// The guest gives another mount a device number of its own, so that inode numbers cannot clash.
    fn flags_of(&self, child: &Inode) -> u32 {
        match child.kind == FileType::Directory && !child.identity.is_beside(&self.identity) {
            true => ATTR_SUBMOUNT,
            false => 0,
        }
    }
}

/// As the immutable and append-only flags make a change.
pub fn is_forbidden(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EPERM)
}

fn examine(dir: &Descriptor, name: &CStr) -> io::Result<Statx> {
    // Without a name there is no link to follow, and Linux 6.11 can then skip the path walk.
    let flags = match name.is_empty() {
        true => AtFlags::EMPTY_PATH,
        false => AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT,
    };
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    Ok(statx(dir, name, flags, wanted)?)
}

fn identity(status: &Statx) -> Identity {
    Identity {
        inode: status.stx_ino,
        place: (
            status.stx_dev_major,
            status.stx_dev_minor,
            status.stx_mnt_id,
        ),
    }
}

/// In nanoseconds since 1970, or 0 if the file system keeps none.
fn birth(status: &Statx) -> u64 {
    let (time, is_known) = (
        status.stx_btime,
        status.stx_mask & StatxFlags::BTIME.bits() != 0,
    );
    let seconds = u64::try_from(time.tv_sec).ok().filter(|_| is_known);
    let nanoseconds = |seconds: u64| {
        seconds
            .checked_mul(1_000_000_000)?
            .checked_add(time.tv_nsec.into())
    };
    seconds.and_then(nanoseconds).unwrap_or(0)
}

fn attr(status: &Statx) -> Attr {
    Attr {
        ino: status.stx_ino,
        size: status.stx_size,
        blocks: status.stx_blocks,
        atime: status.stx_atime.tv_sec as u64,
        mtime: status.stx_mtime.tv_sec as u64,
        ctime: status.stx_ctime.tv_sec as u64,
        atimensec: status.stx_atime.tv_nsec,
        mtimensec: status.stx_mtime.tv_nsec,
        ctimensec: status.stx_ctime.tv_nsec,
        mode: status.stx_mode.into(),
        nlink: status.stx_nlink,
        uid: status.stx_uid.into(),
        gid: status.stx_gid.into(),
        rdev: rustix::fs::makedev(status.stx_rdev_major, status.stx_rdev_minor) as u32,
        blksize: status.stx_blksize,
        flags: 0,
    }
}
