//! The socket between guest-init and a child that has yet to run its command.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::{fcntl_dupfd_cloexec, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

const MAX_REPORT: usize = 4096;
const READY: &[u8] = b"\0";

/// From the child.
pub enum Report {
    Terminal { master: OwnedFd, slave: OwnedFd },
    Ready,
    Failed(String),
}

pub struct Control(OwnedFd);

impl Control {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (one, other) = socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    /// Returns `None` once the child has run its command, or died.
    pub fn receive(&self) -> io::Result<Option<Report>> {
        let mut text = [0; MAX_REPORT];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut text)];
        let len = recvmsg(&self.0, parts, &mut extra, RecvFlags::CMSG_CLOEXEC)?.bytes;
        if let Some(RecvAncillaryMessage::ScmRights(mut fds)) = extra.drain().next()
            && let (Some(master), Some(slave)) = (fds.next(), fds.next())
        {
            return Ok(Some(Report::Terminal { master, slave }));
        }
        Ok(match &text[..len] {
            [] => None,
            READY => Some(Report::Ready),
            reason => Some(Report::Failed(String::from_utf8_lossy(reason).into())),
        })
    }

    pub fn open_gate(&self) -> io::Result<()> {
        Ok(rustix::io::write(&self.0, READY).map(drop)?)
    }

    pub fn send_terminal(&self, master: BorrowedFd, slave: BorrowedFd) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        let fds = [master, slave];
        extra.push(SendAncillaryMessage::ScmRights(&fds));
        let parts = &[IoSlice::new(b"terminal")];
        Ok(sendmsg(&self.0, parts, &mut extra, SendFlags::empty()).map(drop)?)
    }

    /// Uses only read and write, which any seccomp profile allows.
    pub fn wait_at_gate(&self) -> io::Result<()> {
        rustix::io::write(&self.0, READY)?;
        match retry_on_intr(|| rustix::io::read(&self.0, &mut [0]))? {
            0 => Err(io::ErrorKind::BrokenPipe.into()),
            _ => Ok(()),
        }
    }

    pub fn fail(&self, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(MAX_REPORT)];
        let _ = rustix::io::write(&self.0, reason.as_bytes());
    }

    /// Moves the socket to a number of at least `lowest`, and returns that.
    pub fn renumber(&mut self, lowest: RawFd) -> io::Result<RawFd> {
        self.0 = fcntl_dupfd_cloexec(&self.0, lowest)?;
        Ok(self.0.as_raw_fd())
    }
}
