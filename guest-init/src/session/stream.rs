//! Flow control for one descriptor of a process.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use runxc_protocol::{Bytes, MAX_CHUNK, StreamEvent, WINDOW, WindowSize};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{Shutdown, shutdown};

use crate::process::{self, Endpoint, Kind};

/// More than a terminal buffers. It cannot be asked, as part of that lies before its line discipline.
const TERMINAL_BUFFER: usize = 1 << 20;

pub struct Stream {
    /// Closed once both directions have ended.
    fd: Option<OwnedFd>,
    kind: Kind,
    input: Option<Input>,
    output: Option<Output>,
}

/// From the host to the process.
#[derive(Default)]
struct Input {
    pending: VecDeque<u8>,
    ended: bool,
    unreported: usize,
}

/// From the process to the host.
struct Output {
    credit: usize,
    /// After the exit, the most that the process can have left behind. Its children may write on
    /// for ever, and are not waited for.
    left: Option<usize>,
}

impl Stream {
    pub fn new(Endpoint { fd, kind }: Endpoint) -> Self {
        let output = Output {
            credit: WINDOW,
            left: None,
        };
        Self {
            fd: Some(fd),
            kind,
            input: (kind != Kind::Output).then(Input::default),
            output: (kind != Kind::Input).then_some(output),
        }
    }

    /// What to poll for, if anything.
    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let mut events = PollFlags::empty();
        let can_read = self.output.as_ref().is_some_and(|o| o.credit > 0);
        let can_write = self.input.as_ref().is_some_and(|i| !i.pending.is_empty());
        events.set(PollFlags::IN, can_read);
        events.set(PollFlags::OUT, can_write);
        (!events.is_empty()).then_some((self.fd.as_ref()?.as_fd(), events))
    }

    pub fn accept(&mut self, event: StreamEvent) {
        match (event, &mut self.input, &mut self.output) {
            (StreamEvent::Data(data), Some(input), _) => input.pending.extend(data.iter()),
            (StreamEvent::End, Some(input), _) => input.ended = true,
            (StreamEvent::Consumed(len), _, Some(output)) => output.credit += len as usize,
            (StreamEvent::Broken, _, Some(_)) => {
                if self.kind == Kind::Terminal {
                    // Closing the master hangs the terminal up.
                    self.input = None;
                }
                self.close(Shutdown::Read);
            }
            _ => {}
        }
    }

    /// For a new host, which has been sent nothing and has sent nothing.
    pub fn renew_window(&mut self) {
        self.output.iter_mut().for_each(|o| o.credit = WINDOW);
        self.input.iter_mut().for_each(|i| i.unreported = 0);
    }

    pub fn resize(&self, size: WindowSize) {
        if let (Some(master), Kind::Terminal) = (&self.fd, self.kind) {
            let _ = process::resize(master, size);
        }
    }

    /// Moves what can be moved without blocking, and returns what to tell the host.
    pub fn pump(&mut self, ready: PollFlags) -> impl Iterator<Item = StreamEvent> + use<> {
        let written = (ready != PollFlags::IN).then(|| self.write()).flatten();
        let read = (ready != PollFlags::OUT).then(|| self.read()).flatten();
        written.into_iter().chain(read)
    }

    fn write(&mut self) -> Option<StreamEvent> {
        let (input, fd) = (self.input.as_mut()?, self.fd.as_ref()?);
        while !input.pending.is_empty() {
            match rustix::io::write(fd, input.pending.as_slices().0) {
                Ok(len) => {
                    input.pending.drain(..len);
                    input.unreported += len;
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => {
                    self.close(Shutdown::Write);
                    return Some(StreamEvent::Broken);
                }
            }
        }
        if input.ended && input.pending.is_empty() {
            self.close(Shutdown::Write);
            return None;
        }
        // Each report costs VM exits, so a line of input does not get its own.
        let worth_it = input.unreported >= MAX_CHUNK;
        worth_it.then(|| StreamEvent::Consumed(std::mem::take(&mut input.unreported) as u32))
    }

    fn read(&mut self) -> Option<StreamEvent> {
        let (output, fd) = (self.output.as_mut()?, self.fd.as_ref()?);
        if output.left != Some(0) {
            if output.credit == 0 {
                return None;
            }
            let mut data = Vec::with_capacity(output.credit.min(MAX_CHUNK));
            match rustix::io::read(fd, spare_capacity(&mut data)) {
                Err(Errno::AGAIN | Errno::INTR) if output.left.is_none() => return None,
                Ok(0) | Err(_) => {}
                Ok(len) => {
                    output.credit -= len;
                    output.left = output.left.map(|left| left.saturating_sub(len));
                    return Some(StreamEvent::Data(Bytes::from(data)));
                }
            }
        }
        self.close(Shutdown::Read);
        Some(StreamEvent::End)
    }

    fn close(&mut self, direction: Shutdown) {
        match direction {
            Shutdown::Write => self.input = None,
            _ => self.output = None,
        }
        if let (Some(socket), Kind::Socket) = (&self.fd, self.kind) {
            let _ = shutdown(socket, direction);
        }
        if self.input.is_none() && self.output.is_none() {
            self.fd = None;
        }
    }

    /// Call when the process has ended.
    pub fn wind_down(&mut self) {
        self.close(Shutdown::Write);
        if let (Some(output), Some(fd)) = (&mut self.output, &self.fd) {
            output.left = Some(match self.kind {
                Kind::Terminal => TERMINAL_BUFFER,
                _ => ioctl_fionread(fd).unwrap_or(0) as usize,
            });
        }
    }

    pub fn is_drained(&self) -> bool {
        self.output.is_none()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, PipeWriter, Read, Write, pipe};

    use super::*;

    fn stream(fd: impl Into<OwnedFd>, kind: Kind) -> Stream {
        let fd = fd.into();
        rustix::io::ioctl_fionbio(&fd, true).unwrap();
        Stream::new(Endpoint { fd, kind })
    }

    fn output() -> (Stream, PipeWriter) {
        let (reader, writer) = pipe().unwrap();
        (stream(reader, Kind::Output), writer)
    }

    fn data(bytes: &[u8]) -> StreamEvent {
        StreamEvent::Data(Bytes::from(bytes))
    }

    #[test]
    fn output_stops_at_the_window_until_the_host_catches_up() {
        let (mut stream, mut writer) = output();
        let page = [7; 4096];
        for _ in 0..WINDOW / page.len() {
            writer.write_all(&page).unwrap();
            assert_eq!(stream.read(), Some(data(&page)));
        }
        writer.write_all(b"more").unwrap();
        assert!(stream.interest().is_none() && stream.read().is_none());
        stream.accept(StreamEvent::Consumed(3));
        assert_eq!(stream.read(), Some(data(b"mor")));
    }

    #[test]
    fn output_ends_after_the_exit_though_a_child_holds_the_pipe() {
        let (mut stream, mut writer) = output();
        writer.write_all(b"last").unwrap();
        stream.wind_down();
        assert_eq!(stream.read(), Some(data(b"last")));
        writer.write_all(b"from the child").unwrap();
        assert_eq!(stream.read(), Some(StreamEvent::End));
        assert!(stream.is_drained());
    }

    #[test]
    fn a_reader_that_has_gone_breaks_the_pipe() {
        let (mut stream, mut writer) = output();
        stream.accept(StreamEvent::Broken);
        assert_eq!(
            writer.write(b"x").unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
    }

    #[test]
    fn input_ends_after_its_last_byte() {
        let (mut reader, writer) = pipe().unwrap();
        let mut stream = stream(writer, Kind::Input);
        stream.accept(data(b"all of it"));
        stream.accept(StreamEvent::End);
        assert_eq!(stream.write(), None);
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "all of it");
    }
}
