//! The kernel's questions about the share's sockets and FIFOs. The formats are those of
//! fs/sharefs/question.h.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};

use runxc_protocol::{Purpose, SocketCall};
use rustix::io::{Errno, retry_on_intr};

const FIXED_LEN: usize = 56;

pub struct Kernel(File);

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Connect,
    Bind,
    Listen,
    CloseSocket,
    OpenFifo,
    CloseFifo,
}

pub struct Question {
    id: u64,
    pub subject: Subject,
    /// Tells one socket or open file from the others.
    pub token: u64,
    /// A socket's type, or a file's access mode.
    pub kind: i32,
    pub mode: u32,
    pub device: u32,
    pub pid: i32,
    pub call: SocketCall,
}

impl Kernel {
    pub fn open() -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .open("/proc/fs/host_sockets");
        file.map(Self)
    }

    pub fn next_question(&self) -> io::Result<Question> {
        use Subject::*;

        let mut buffer = [0; FIXED_LEN + libc::PATH_MAX as usize];
        let len = retry_on_intr(|| rustix::io::read(&self.0, &mut buffer))?;
        let (longs, words) = (buffer.as_chunks().0, buffer.as_chunks().0);
        let [id, inode, token] = [0, 1, 2].map(|index| u64::from_ne_bytes(longs[index]));
        let [subject, kind, mode, device, pid, uid, gid] =
            std::array::from_fn(|index| u32::from_ne_bytes(words[6 + index]));
        let subjects = [Connect, Bind, Listen, CloseSocket, OpenFifo, CloseFifo];
        Ok(Question {
            id,
            subject: *subjects.get(subject as usize).ok_or(Errno::PROTO)?,
            token,
            kind: kind as i32,
            mode,
            device,
            pid: pid as i32,
            call: SocketCall {
                path: buffer[FIXED_LEN..len].to_vec().into(),
                inode,
                is_stream: kind as i32 == libc::SOCK_STREAM,
                uid,
                gid,
                purpose: Purpose::Connect,
            },
        })
    }

    /// The answer to `Connect` has a socket. Fails if the caller has stopped waiting.
    pub fn answer(
        &self,
        question: &Question,
        answer: Result<Option<BorrowedFd>, Errno>,
    ) -> io::Result<()> {
        let number = |fd: Option<BorrowedFd>| fd.map_or(0, |fd| fd.as_raw_fd());
        let result = answer.map_or_else(|errno| -errno.raw_os_error(), number);
        let answer = [question.id.to_ne_bytes(), i64::from(result).to_ne_bytes()];
        (&self.0).write_all(answer.as_flattened())
    }
}
