//! Messages between runxc's own processes: a JSON packet and at most one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_PACKET: usize = 64 << 10;
/// The most that Linux passes in one message.
pub const MAX_FDS: usize = 253;

pub struct Channel(OwnedFd);

pub struct Listener(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (one, other) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        Ok((Self(one), Self(other)))
    }

    /// The time limit covers connecting, and each later call.
    pub fn connect(path: &Path, limit: Duration) -> io::Result<Self> {
        let channel = Self(socket()?);
        channel.set_time_limit(limit)?;
        with_address(path, |address| net::connect(&channel, address))?;
        Ok(channel)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn set_time_limit(&self, limit: Duration) -> io::Result<()> {
        set_socket_timeout(self, Timeout::Recv, Some(limit))?;
        Ok(set_socket_timeout(self, Timeout::Send, Some(limit))?)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, None)
    }

    pub fn send_with(&self, message: &impl Serialize, fd: Option<BorrowedFd>) -> io::Result<()> {
        send_bytes(self.as_fd(), &serde_json::to_vec(message)?, fd.as_slice())
    }

    pub fn receive<M: DeserializeOwned>(&self) -> io::Result<M> {
        Ok(self.receive_with()?.0)
    }

    /// The peer's end is `UnexpectedEof`, and the time limit is `WouldBlock`.
    pub fn receive_with<M: DeserializeOwned>(&self) -> io::Result<(M, Option<OwnedFd>)> {
        // Most are tiny, and clearing the largest buffer would cost more than all else.
        let measure = RecvFlags::PEEK | RecvFlags::TRUNC;
        let next = retry_on_intr(|| net::recvmsg(self, &mut [], &mut Default::default(), measure))?;
        let mut packet = vec![0; next.bytes.min(MAX_PACKET)];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(&mut packet)];
            net::recvmsg(self, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let message = serde_json::from_slice(&packet[..received.bytes]);
        Ok((message.map_err(|_| io::ErrorKind::InvalidData)?, fd))
    }
}

impl Listener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = socket()?;
        with_address(path, |address| net::bind(&socket, address))?;
        net::listen(&socket, 128)?;
        Ok(Self(socket))
    }

    pub fn accept(&self) -> io::Result<Channel> {
        let accept = || net::accept_with(self, SocketFlags::CLOEXEC);
        Ok(Channel(retry_on_intr(accept)?))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<OwnedFd> for Listener {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether a send has failed because the peer has gone. What it sent before can still be read.
pub fn is_closed(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
    )
}

/// Sends bytes and up to [`MAX_FDS`] descriptors on any Unix socket.
pub fn send_bytes(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let bytes = &[IoSlice::new(bytes)];
    retry_on_intr(|| net::sendmsg(socket, bytes, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Gives `call` an address for `path`, whose directory may be too deep for `sockaddr_un`.
pub fn with_address(
    path: &Path,
    call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<()> {
    if let Ok(address) = SocketAddrUnix::new(path) {
        return Ok(call(&address)?);
    }
    let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short = Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name);
    Ok(call(&SocketAddrUnix::new(short)?)?)
}

fn socket() -> io::Result<OwnedFd> {
    let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
    Ok(net::socket_with(AddressFamily::UNIX, kind, flags, None)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn carries_a_descriptor_through_a_deep_path() {
        let top = tempfile::tempdir().unwrap();
        let dir = top.path().join("x".repeat(200));
        std::fs::create_dir(&dir).unwrap();
        let listener = Listener::bind(&dir.join("socket")).unwrap();
        let client = Channel::connect(&dir.join("socket"), Duration::from_secs(60)).unwrap();
        let server = listener.accept().unwrap();

        client.send_with(&7, Some(listener.as_fd())).unwrap();
        let (number, fd) = server.receive_with::<u8>().unwrap();
        assert_eq!((number, fd.is_some()), (7, true));
        drop(client);
        let end = server.receive::<u8>().unwrap_err();
        assert_eq!(end.kind(), io::ErrorKind::UnexpectedEof);
    }
}
