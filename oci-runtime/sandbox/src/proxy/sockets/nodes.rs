//! Opens or makes the nodes that the guest names. The guest is hostile, so this has no more rights
//! than the monitor, and follows no path out of the container's tree.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};

use runxc_protocol::{Datagram, Purpose, SocketCall, receive};
use runxc_spec::Rights;
use runxc_sys::{beneath, privileges};
use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::CapabilitySet;

use super::{Guest, answer, fifos, join, listeners};

pub struct Nodes {
    pub root: File,
    pub rights: Rights,
}

impl Nodes {
    /// The calling thread takes on the caller's user, and must be in /proc/self/fd.
    pub fn relay(
        &self,
        call: &SocketCall,
        mut guest: &UnixStream,
        container: &Guest,
    ) -> io::Result<()> {
        let opened = self.open(call);
        if opened.is_err() || !matches!(call.purpose, Purpose::ReadFifo | Purpose::WriteFifo) {
            answer(guest, &opened)?;
        }
        match (call.purpose, opened?) {
            (Purpose::ReadFifo, node) => fifos::carry_in(&name_of(&node), guest),
            (Purpose::WriteFifo, node) => fifos::carry_out(&name_of(&node), guest),
            (Purpose::Bind { token, .. }, socket) => {
                listeners::serve_twin(socket, (token, call.is_stream), guest, container)
            }
            (_, socket) if call.is_stream => join(guest, &socket.into()),
            (_, socket) => {
                let socket = UnixDatagram::from(socket);
                while let Ok(Datagram { payload }) = receive(&mut guest) {
                    socket.send(&payload)?;
                }
                Ok(())
            }
        }
    }

    /// Returns a socket, or the node of a FIFO.
    fn open(&self, call: &SocketCall) -> io::Result<OwnedFd> {
        // Servers such as PostgreSQL ask who is calling.
        if self.rights.capabilities().contains(CapabilitySet::SETUID) {
            privileges::act_as((call.uid, call.gid), &[], CapabilitySet::DAC_OVERRIDE)?;
        }
        let path = Path::new(OsStr::from_bytes(&call.path));
        let kind = if call.is_stream {
            SocketType::STREAM
        } else {
            SocketType::DGRAM
        };
        let socket = || net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None);
        match call.purpose {
            Purpose::Connect => {
                let (node, socket) = (self.find(path, call.inode, FileType::Socket)?, socket()?);
                net::connect(&socket, &SocketAddrUnix::new(name_of(&node))?)?;
                Ok(socket)
            }
            Purpose::Bind { mode, .. } => {
                let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
                let (dir, socket) = (
                    self.find(parent, call.inode, FileType::Directory)?,
                    socket()?,
                );
                // The node takes the socket's mode.
                rustix::fs::fchmod(&socket, Mode::from_raw_mode(mode & 0o777))?;
                net::bind(&socket, &SocketAddrUnix::new(name_of(&dir).join(name))?)?;
                Ok(socket)
            }
            Purpose::ReadFifo | Purpose::WriteFifo => self.find(path, call.inode, FileType::Fifo),
            _ => Err(Errno::NOSYS.into()),
        }
    }

    fn find(&self, path: &Path, inode: u64, kind: FileType) -> io::Result<OwnedFd> {
        let is_meant = |node: &OwnedFd| {
            let found = rustix::fs::fstat(node);
            found.is_ok_and(|it| it.st_ino == inode && FileType::from_raw_mode(it.st_mode) == kind)
        };
        let node = beneath::open(self.root.as_fd(), path).ok();
        Ok(node.filter(is_meant).ok_or(Errno::CONNREFUSED)?)
    }
}

fn name_of(node: &OwnedFd) -> PathBuf {
    node.as_raw_fd().to_string().into()
}
