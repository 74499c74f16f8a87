//! The FIFOs in volumes. guest-init is one more writer or reader of each, on the host's behalf.
//!
//! While a process here reads a FIFO, the host's writers are carried in. While processes only write
//! to it, their bytes go out to a reader there. Never both, or the host would read its own writes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use runxc_protocol::{FifoEvent, MAX_CHUNK, Purpose, SocketAnswer, SocketCall, receive};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::kernel::{Question, Subject};
use super::{Owner, offers, open_node, spawn};
use crate::sys;

/// The kernel asks before it counts a reader, so one may still be on its way.
const READER_PAUSE: Duration = Duration::from_millis(1);

/// By token: the FIFO, and whether that open file reads.
static ENDS: Mutex<BTreeMap<u64, (Arc<Fifo>, bool)>> = Mutex::new(BTreeMap::new());

pub struct Fifo {
    device_and_inode: (u32, u64),
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// As the last process that opened it sees it.
    place: Option<Place>,
    relay: Option<Relay>,
}

struct Place {
    container: String,
    call: SocketCall,
    node: Arc<OwnedFd>,
}

struct Relay {
    purpose: Purpose,
    /// Closing it tells the thread to finish.
    order: UnixStream,
    thread: JoinHandle<()>,
}

/// Notes an open or a close. Returns the FIFO, unless it is none of the host's concern.
pub fn note(question: &Question) -> Option<Arc<Fifo>> {
    let mut ends = sys::lock(&ENDS);
    if question.subject == Subject::CloseFifo {
        return ends.remove(&question.token).map(|(fifo, _)| fifo);
    }
    let device_and_inode = (question.device, question.call.inode);
    let known = ends
        .values()
        .find(|(it, _)| it.device_and_inode == device_and_inode);
    let state = Mutex::default();
    let fifo = known.map_or_else(
        || {
            Arc::new(Fifo {
                device_and_inode,
                state,
            })
        },
        |it| it.0.clone(),
    );
    ends.insert(
        question.token,
        (fifo.clone(), question.kind != libc::O_WRONLY),
    );
    Some(fifo)
}

impl Fifo {
    /// Ends or starts the relay, to suit the processes that have it open now. So the last writer's
    /// close returns only when the host has its bytes.
    pub fn follow(&self, question: &Question, owner: Owner) -> io::Result<()> {
        let mut state = sys::lock(&self.state);
        if question.subject == Subject::OpenFifo {
            state.place = Some(Place {
                container: owner(question.pid).ok_or(Errno::SRCH)?,
                call: question.call.clone(),
                node: open_node(question)?.into(),
            });
        }
        let wanted = self.direction();
        let is_over = |it: &mut Relay| Some(it.purpose) != wanted || it.thread.is_finished();
        if let Some(Relay { order, thread, .. }) = state.relay.take_if(is_over) {
            drop(order);
            // A panic ends the VM.
            let _ = thread.join();
        }
        if let (Some(purpose), Some(place), None) = (wanted, &state.place, &state.relay) {
            state.relay = Some(place.start(purpose)?);
        }
        Ok(())
    }

    fn direction(&self) -> Option<Purpose> {
        let ends = sys::lock(&ENDS);
        let own = ends
            .values()
            .filter(|(fifo, _)| std::ptr::eq(&**fifo, self));
        let has_reader = own.map(|&(_, reads)| reads).max()?;
        Some(if has_reader {
            Purpose::ReadFifo
        } else {
            Purpose::WriteFifo
        })
    }
}

impl Place {
    fn start(&self, purpose: Purpose) -> io::Result<Relay> {
        let call = SocketCall {
            purpose,
            ..self.call.clone()
        };
        let (host, errno) = offers::ask(&self.container, &call)?;
        let ((order, orders), node) = (UnixStream::pair()?, self.node.clone());
        let link = Link { host, orders, node };
        let thread = match (purpose, errno) {
            (Purpose::ReadFifo, 0) => spawn(move || link.close_after(link.carry_in())),
            (_, 0) => {
                // Now, so that an open which does not wait finds its reader.
                let pipe = link.open(true)?;
                spawn(move || link.close_after(link.carry_out(pipe)))
            }
            (Purpose::WriteFifo, libc::ENXIO) => {
                spawn(move || link.close_after(link.wait_for_reader()))
            }
            _ => Err(io::Error::from_raw_os_error(errno)),
        }?;
        Ok(Relay {
            purpose,
            order,
            thread,
        })
    }
}

/// What a relay's thread has.
struct Link {
    host: File,
    orders: UnixStream,
    node: Arc<OwnedFd>,
}

impl Link {
    /// A reader is opened for writing too, so that it never sees the end of the writers.
    fn open(&self, reads: bool) -> io::Result<File> {
        let mut options = File::options();
        options
            .read(reads)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        options.open(format!("/proc/self/fd/{}", self.node.as_raw_fd()))
    }

    /// Waits for an event. False if the order to finish comes first.
    fn wait(&self, fd: impl AsFd, event: PollFlags) -> io::Result<bool> {
        let mut fds = [
            PollFd::new(&self.orders, PollFlags::IN),
            PollFd::new(&fd, event),
        ];
        sys::poll(&mut fds, None)?;
        Ok(fds[0].revents().is_empty())
    }

    /// Waits until the host has closed its end. A failure has closed the pipe, which tells the
    /// processes of it.
    fn close_after(&self, _outcome: io::Result<()>) {
        if net::shutdown(&self.host, Shutdown::Write).is_ok() {
            let _ = io::copy(&mut &self.host as &mut dyn Read, &mut io::sink());
        }
    }

    fn carry_in(&self) -> io::Result<()> {
        let mut pipe = None;
        while self.wait(&self.host, PollFlags::IN)? {
            match (receive(&mut &self.host).map_err(io::Error::other)?, &pipe) {
                (FifoEvent::FirstOpened, _) => pipe = Some(self.open_for_readers()?),
                (FifoEvent::Wrote(bytes), Some(pipe)) => self.write(pipe, &bytes)?,
                _ => pipe = None,
            }
        }
        Ok(())
    }

    fn open_for_readers(&self) -> io::Result<File> {
        loop {
            match self.open(false) {
                Err(error)
                    if error.raw_os_error() == Some(libc::ENXIO)
                        && !sys::wait_for(
                            self.orders.as_fd(),
                            PollFlags::IN,
                            Some(READER_PAUSE),
                        )? => {}
                opened => return opened,
            }
        }
    }

    fn write(&self, mut pipe: &File, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() && self.wait(pipe, PollFlags::OUT)? {
            match pipe.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => bytes = &bytes[written?..],
            }
        }
        Ok(())
    }

    fn wait_for_reader(&self) -> io::Result<()> {
        if self.wait(&self.host, PollFlags::IN)?
            && matches!(receive(&mut &self.host), Ok(SocketAnswer { errno: 0 }))
        {
            self.carry_out(self.open(true)?)?;
        }
        Ok(())
    }

    fn carry_out(&self, mut pipe: File) -> io::Result<()> {
        let mut buffer = vec![0; MAX_CHUNK];
        loop {
            let watched = [self.orders.as_fd(), self.host.as_fd(), pipe.as_fd()];
            let mut fds = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            sys::poll(&mut fds, None)?;
            // The host's reader has gone.
            if !fds[1].revents().is_empty() {
                return Ok(());
            }
            let (is_last, mut left) = (
                !fds[0].revents().is_empty(),
                rustix::io::ioctl_fionread(&pipe)?,
            );
            while left > 0 {
                let len = pipe.read(&mut buffer)?;
                (&self.host).write_all(&buffer[..len])?;
                left = left.saturating_sub(len as u64);
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
