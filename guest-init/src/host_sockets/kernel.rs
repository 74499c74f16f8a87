//! The kernel's questions about sockets that nothing in the guest has bound. The formats are those
//! of fs/sharefs/socket.c.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};

use runxc_protocol::SocketCall;
use rustix::io::{Errno, retry_on_intr};

const FIXED_LEN: usize = 32;

pub struct Kernel(File);

pub struct Question {
    id: u64,
    pub pid: i32,
    /// `None` for a kind of socket that does not cross.
    pub call: Option<SocketCall>,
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
        let mut buffer = [0; FIXED_LEN + libc::PATH_MAX as usize];
        let len = retry_on_intr(|| rustix::io::read(&self.0, &mut buffer))?;
        let (longs, words) = (buffer.as_chunks().0, buffer.as_chunks().0);
        let [id, inode] = [0, 1].map(|index| u64::from_ne_bytes(longs[index]));
        let [kind, pid, uid, gid] = [4, 5, 6, 7].map(|index| u32::from_ne_bytes(words[index]));
        let crosses = matches!(kind as i32, libc::SOCK_STREAM | libc::SOCK_DGRAM);
        let call = crosses.then(|| SocketCall {
            path: buffer[FIXED_LEN..len].to_vec().into(),
            inode,
            is_stream: kind as i32 == libc::SOCK_STREAM,
            uid,
            gid,
        });
        Ok(Question {
            id,
            pid: pid as i32,
            call,
        })
    }

    /// Fails if the caller has stopped waiting.
    pub fn answer(
        &self,
        question: &Question,
        stand_in: Result<BorrowedFd, Errno>,
    ) -> io::Result<()> {
        let result = stand_in.map_or_else(|errno| -errno.raw_os_error(), |fd| fd.as_raw_fd());
        let answer = [question.id.to_ne_bytes(), i64::from(result).to_ne_bytes()];
        (&self.0).write_all(answer.as_flattened())
    }
}
