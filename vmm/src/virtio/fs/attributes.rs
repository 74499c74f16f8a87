//! Changes a file's attributes, and reads and changes its extended ones.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{
    self, AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid, XattrFlags,
};
use virtiofsd::filesystem::SetattrValid as Valid;
use virtiofsd::fuse::SetattrIn;
use virtiofsd::soft_idmap::Id;

use super::host::{Descriptor, Host, Inode};
use crate::error::os_result;

/// Linux allows no longer value, or list of names.
const MAX_XATTR: u32 = 64 << 10;

/// What a request for an extended attribute, or for their names, is answered with.
pub enum Sized {
    /// If the guest has asked for none of it.
    Length(u32),
    Bytes(Vec<u8>),
}

impl Host {
    /// `file` has the inode open, and lets a writer truncate a file that has become read-only.
    pub fn change(
        &self,
        inode: &Inode,
        file: Option<&Descriptor>,
        to: &SetattrIn,
        valid: Valid,
    ) -> io::Result<()> {
        if valid.contains(Valid::MODE) {
            match file {
                Some(file) => fs::fchmod(file, Mode::from_raw_mode(to.mode))?,
                None => self.chmod(inode, to.mode)?,
            }
        }
        if valid.intersects(Valid::UID | Valid::GID) {
            let id = |flag, id| Some(id).filter(|&id| valid.contains(flag) && id != u32::MAX);
            let uid = id(Valid::UID, to.uid.into_inner()).map(Uid::from_raw);
            let gid = id(Valid::GID, to.gid.into_inner()).map(Gid::from_raw);
            match file {
                Some(file) => fs::fchown(file, uid, gid),
                None => fs::chownat(&inode.fd, c"", uid, gid, AtFlags::EMPTY_PATH),
            }?;
        }
        if valid.contains(Valid::SIZE) {
            match file {
                Some(file) => fs::ftruncate(file, to.size),
                None => fs::ftruncate(self.open(inode, OFlags::WRONLY)?, to.size),
            }?;
        }
        if valid.intersects(Valid::ATIME | Valid::MTIME) {
            let time = |[set, now]: [Valid; 2], seconds: u64, nanoseconds: u32| Timespec {
                tv_sec: seconds as i64,
                tv_nsec: match (valid.contains(now), valid.contains(set)) {
                    (true, _) => UTIME_NOW,
                    (false, true) => nanoseconds.into(),
                    (false, false) => UTIME_OMIT,
                },
            };
            let times = Timestamps {
                last_access: time([Valid::ATIME, Valid::ATIME_NOW], to.atime, to.atimensec),
                last_modification: time([Valid::MTIME, Valid::MTIME_NOW], to.mtime, to.mtimensec),
            };
            match file {
                Some(file) => fs::futimens(file, &times),
                None => {
                    let (dir, name) = self.path_of(inode);
                    fs::utimensat(dir, name, &times, AtFlags::empty())
                }
            }?;
        }
        Ok(())
    }

    pub fn chmod(&self, inode: &Inode, mode: u32) -> io::Result<()> {
        let ((dir, name), mode) = (self.path_of(inode), Mode::from_raw_mode(mode));
        Ok(fs::chmodat(dir, name, mode, AtFlags::empty())?)
    }

    pub fn get_xattr(&self, inode: &Inode, name: &CStr, size: u32) -> io::Result<Sized> {
        let path = self.relative_path_of(&inode.fd)?;
        sized(size, |room| {
            let (value, len) = (room.as_mut_ptr().cast(), room.len());
            // SAFETY: the two are C strings, and the length is that of the buffer.
            unsafe { libc::getxattr(path.as_c_str().as_ptr(), name.as_ptr(), value, len) }
        })
    }

    /// Whether `name` in `dir` has the attribute. The name is one component, and is not followed.
    pub fn has_xattr_at(&self, dir: &Inode, name: &CStr, attribute: &CStr) -> bool {
        self.relative_path_of(&dir.fd).is_ok_and(|dir| {
            let path = [dir.as_bytes(), b"/", name.to_bytes()].concat();
            fs::lgetxattr(path, attribute, &mut [0u8; 0]).is_ok()
        })
    }

    pub fn list_xattrs(&self, inode: &Inode, size: u32) -> io::Result<Sized> {
        let path = self.relative_path_of(&inode.fd)?;
        // SAFETY: the path is a C string, and the length is that of the buffer.
        sized(size, |room| unsafe {
            libc::listxattr(
                path.as_c_str().as_ptr(),
                room.as_mut_ptr().cast(),
                room.len(),
            )
        })
    }

    pub fn set_xattr(
        &self,
        inode: &Inode,
        name: &CStr,
        value: &[u8],
        flags: u32,
    ) -> io::Result<()> {
        let (path, flags) = (
            self.relative_path_of(&inode.fd)?,
            XattrFlags::from_bits_retain(flags),
        );
        Ok(fs::setxattr(path, name, value, flags)?)
    }

    pub fn remove_xattr(&self, inode: &Inode, name: &CStr) -> io::Result<()> {
        Ok(fs::removexattr(self.relative_path_of(&inode.fd)?, name)?)
    }
}

impl Descriptor {
    pub fn list_xattrs(&self, size: u32) -> io::Result<Sized> {
        // SAFETY: the length is that of the buffer.
        sized(size, |room| unsafe {
            libc::flistxattr(self.as_raw_fd(), room.as_mut_ptr().cast(), room.len())
        })
    }
}

/// `get` is libc's call, which unlike rustix's returns the length for an empty buffer.
fn sized(size: u32, get: impl FnOnce(&mut [u8]) -> isize) -> io::Result<Sized> {
    let mut bytes = vec![0; size.min(MAX_XATTR) as usize];
    let len = os_result(get(&mut bytes))? as usize;
    bytes.truncate(len);
    Ok(match size {
        0 => Sized::Length(len as u32),
        _ => Sized::Bytes(bytes),
    })
}
