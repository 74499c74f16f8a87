//! The host's end of a process: copies its streams and waits for its exit.
//!
//! Each stream has a thread, because the engine's descriptors are shared with
//! other processes and so cannot be made non-blocking.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::{
    Bytes, Error, Exit, FromProcess, MAX_CHUNK, StreamEvent, ToProcess, WINDOW, WindowSize,
    receive, send,
};

/// A connection on which `Create` or `Exec` has succeeded.
///
/// Attach a reader or writer to every stream that the request declared, then
/// call [`wait`](Self::wait). They must block. The session holds at most two
/// [`WINDOW`]s per stream, whatever the guest sends.
pub struct Session {
    connection: BufReader<UnixStream>,
    remote: Remote,
    inputs: BTreeMap<u32, Arc<Watched<Credit>>>,
    outputs: BTreeMap<u32, Arc<Watched<Backlog>>>,
    /// The work of each output that has no thread yet.
    unstarted: BTreeMap<u32, Box<dyn FnOnce() + Send + Sync>>,
    writers: Vec<JoinHandle<()>>,
}

/// Signals and resizes a session's process from any thread.
#[derive(Clone)]
pub struct Remote(Arc<Mutex<UnixStream>>);

struct Credit {
    bytes: usize,
    broken: bool,
}

#[derive(Default)]
struct Backlog {
    bytes: VecDeque<u8>,
    ended: bool,
}

impl Session {
    /// Takes the connection over, and clears its timeouts.
    pub fn new(connection: UnixStream) -> io::Result<Self> {
        connection.set_read_timeout(None)?;
        connection.set_write_timeout(None)?;
        Ok(Self {
            remote: Remote(Arc::new(Mutex::new(connection.try_clone()?))),
            connection: BufReader::new(connection),
            inputs: BTreeMap::new(),
            outputs: BTreeMap::new(),
            unstarted: BTreeMap::new(),
            writers: Vec::new(),
        })
    }

    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Feeds `source` to the process. Its end, or an error, ends the stream.
    pub fn input(&mut self, stream: u32, source: impl Read + Send + 'static) -> io::Result<()> {
        let credit = Watched::new(Credit {
            bytes: WINDOW,
            broken: false,
        });
        self.inputs.insert(stream, credit.clone());
        let remote = self.remote();
        thread::Builder::new().spawn(move || copy_in(source, stream, &credit, &remote))?;
        Ok(())
    }

    /// Copies the process's output to `sink`, and drops that at the end.
    pub fn output(&mut self, stream: u32, sink: impl Write + Send + 'static) -> io::Result<()> {
        let writer = self.writer(stream, sink);
        self.start(writer)
    }

    /// The same for a process that seldom writes. The thread starts when it first does, and if that
    /// fails, so does the session.
    pub fn rare_output(&mut self, stream: u32, sink: impl Write + Send + Sync + 'static) {
        let writer = self.writer(stream, sink);
        self.unstarted.insert(stream, Box::new(writer));
    }

    fn writer<W: Write>(&mut self, stream: u32, sink: W) -> impl FnOnce() + use<W> {
        let (backlog, remote) = (Watched::new(Backlog::default()), self.remote());
        self.outputs.insert(stream, backlog.clone());
        move || copy_out(sink, stream, &backlog, &remote)
    }

    fn start(&mut self, writer: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.writers.push(thread::Builder::new().spawn(writer)?);
        Ok(())
    }

    /// Returns once the process has ended, or the connection has failed, and
    /// all output that arrived is written. A hostile guest decides how often
    /// `on_oom` is called.
    pub fn wait(mut self, mut on_oom: impl FnMut()) -> Result<Exit, Error> {
        let result = loop {
            match receive(&mut self.connection) {
                Ok(FromProcess::Stream(stream, event)) => {
                    if let Err(error) = self.dispatch(stream, event) {
                        break Err(error);
                    }
                }
                Ok(FromProcess::OutOfMemory) => on_oom(),
                Ok(FromProcess::Exited(exit)) => break Ok(exit),
                Err(error) => break Err(error),
            }
        };
        // Frees any thread that is sending to a guest which no longer reads.
        let _ = self.connection.get_ref().shutdown(std::net::Shutdown::Both);
        for credit in self.inputs.values() {
            credit.change(|credit| credit.broken = true);
        }
        for backlog in self.outputs.values() {
            backlog.change(|backlog| backlog.ended = true);
        }
        for thread in self.writers {
            // Output has been lost, so no exit status would be true.
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        result
    }

    fn dispatch(&mut self, stream: u32, event: StreamEvent) -> Result<(), Error> {
        const UNKNOWN: Error = Error::Violation("it named a stream that does not exist");
        if let Some(writer) = self.unstarted.remove(&stream) {
            self.start(writer)?;
        }
        let input = || self.inputs.get(&stream).ok_or(UNKNOWN);
        let output = || self.outputs.get(&stream).ok_or(UNKNOWN);
        match event {
            StreamEvent::Data(data) => output()?.change(|backlog| {
                if backlog.bytes.len() + data.len() > WINDOW {
                    return Err(Error::Violation("it sent more output than was asked for"));
                }
                backlog.bytes.extend(data.iter());
                Ok(())
            })?,
            StreamEvent::End => output()?.change(|backlog| backlog.ended = true),
            StreamEvent::Consumed(bytes) => {
                input()?.change(|credit| credit.bytes = WINDOW.min(credit.bytes + bytes as usize));
            }
            StreamEvent::Broken => input()?.change(|credit| credit.broken = true),
        }
        Ok(())
    }
}

impl Remote {
    pub fn signal(&self, signal: i32) -> Result<(), Error> {
        self.send(&ToProcess::Signal(signal))
    }

    /// The guest's terminal raises SIGWINCH if the size has changed.
    pub fn resize(&self, size: WindowSize) -> Result<(), Error> {
        self.send(&ToProcess::Resize(size))
    }

    /// A failure is left for [`Session::wait`] to find.
    fn stream(&self, stream: u32, event: StreamEvent) {
        let _ = self.send(&ToProcess::Stream(stream, event));
    }

    fn send(&self, message: &ToProcess) -> Result<(), Error> {
        let mut connection = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        send(&mut *connection, message)
    }
}

fn copy_in(mut source: impl Read, stream: u32, credit: &Watched<Credit>, remote: &Remote) {
    // Most input is short or empty.
    let mut buffer = vec![0; 1024];
    loop {
        let room = match &*credit.when(|credit| credit.bytes > 0 || credit.broken) {
            Credit { broken: true, .. } => return,
            Credit { bytes, .. } => buffer.len().min(*bytes),
        };
        match source.read(&mut buffer[..room]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => return remote.stream(stream, StreamEvent::End),
            Ok(len) => {
                credit.change(|credit| credit.bytes -= len);
                remote.stream(stream, StreamEvent::Data(Bytes::from(&buffer[..len])));
                if len == buffer.len() {
                    buffer.resize(MAX_CHUNK, 0);
                }
            }
        }
    }
}

fn copy_out(mut sink: impl Write, stream: u32, backlog: &Watched<Backlog>, remote: &Remote) {
    let mut unreported = 0;
    loop {
        let ready = |backlog: &Backlog| !backlog.bytes.is_empty() || backlog.ended;
        let bytes = Vec::from(std::mem::take(&mut backlog.when(ready).bytes));
        if bytes.is_empty() {
            return;
        }
        if sink.write_all(&bytes).and_then(|()| sink.flush()).is_err() {
            return remote.stream(stream, StreamEvent::Broken);
        }
        // Each report costs VM exits, so a line of output does not get its own.
        unreported += bytes.len();
        if unreported >= MAX_CHUNK {
            remote.stream(stream, StreamEvent::Consumed(unreported as u32));
            unreported = 0;
        }
    }
}

/// A value that one thread changes and another waits on.
struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    fn new(value: T) -> Arc<Self> {
        Arc::new(Self {
            value: Mutex::new(value),
            changed: Condvar::new(),
        })
    }

    fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.lock().unwrap_or_else(PoisonError::into_inner));
        self.changed.notify_one();
        result
    }

    fn when(&self, ready: impl Fn(&T) -> bool) -> MutexGuard<'_, T> {
        let value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed
            .wait_while(value, |value| !ready(value))
            .unwrap_or_else(PoisonError::into_inner)
    }
}
