//! The guest's end of a process: copies its streams, and sees it to its exit.

pub mod requests;
mod stream;
mod suspension;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Result, ensure};
use runxc_protocol::{Exit, FromProcess, MAX_CHUNK, Reply, ToProcess, decode, encode, send};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};

use self::requests::SessionRequests;
use self::stream::Stream;
use crate::cgroup::{self, Cgroup, Events, Freezer};
use crate::process::{self, Child, Streams};
use crate::sys;

pub struct Session<'a> {
    connection: &'a File,
    child: &'a Child,
    streams: BTreeMap<u32, Stream>,
    _terminal_slave: Option<OwnedFd>,
    /// The start of a message from the host.
    inbox: Vec<u8>,
    duties: Option<Duties<'a>>,
    memory_events: Option<Events>,
    /// Since the last suspension.
    freezer: Option<Freezer>,
    oom_kills: u64,
    exit: Option<Exit>,
}

/// Those of a container's first process.
#[derive(Clone, Copy)]
struct Duties<'a> {
    cgroup: &'a Cgroup,
    requests: &'a SessionRequests,
}

#[derive(Clone, Copy)]
enum Source {
    SessionRequests,
    Host,
    Child,
    Memory,
    Stream(u32),
}

impl<'a> Session<'a> {
    pub fn new(connection: &'a File, child: &'a Child, streams: Streams) -> Self {
        let endpoints = streams.endpoints.into_iter();
        Self {
            connection,
            child,
            streams: endpoints.map(|(n, end)| (n, Stream::new(end))).collect(),
            _terminal_slave: streams.terminal_slave,
            inbox: Vec::new(),
            duties: None,
            memory_events: None,
            freezer: None,
            oom_kills: 0,
            exit: None,
        }
    }

    /// Reports the OOM kills in `cgroup`, and runs the container's requests.
    pub fn stand_for(&mut self, cgroup: &'a Cgroup, requests: &'a SessionRequests) {
        self.duties = Some(Duties { cgroup, requests });
        self.memory_events = cgroup.memory_events().ok();
    }

    /// Accepts the request, and returns once all output is sent; or with `None` if the host has
    /// gone, which kills the child. Either way `after_exit` runs once the child has ended.
    pub fn run(mut self, after_exit: impl FnOnce()) -> Option<Exit> {
        let connected = self.until_exit().is_ok();
        self.child.kill();
        after_exit();
        (connected && self.drain().is_ok()).then_some(self.exit)?
    }

    fn until_exit(&mut self) -> Result<()> {
        send(&mut self.connection, &Reply::Done)?;
        while self.exit.is_none() {
            self.step()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.report_oom_kills()?;
        self.streams.values_mut().for_each(Stream::wind_down);
        loop {
            for number in self.streams.keys().copied().collect::<Vec<_>>() {
                self.pump(number, PollFlags::IN)?;
            }
            if self.streams.values().all(Stream::is_drained) {
                return Ok(());
            }
            if self.streams.values().all(|s| s.interest().is_none()) {
                self.step()?;
            }
        }
    }

    fn step(&mut self) -> Result<()> {
        for (source, events) in self.wait()? {
            match source {
                Source::SessionRequests if self.exit.is_some() => {}
                // The other events may be those of a connection that this replaces.
                Source::SessionRequests => {
                    return self.duties.map_or(Ok(()), |d| self.run_errands(d));
                }
                Source::Host => self.listen()?,
                Source::Child => self.exit = Some(self.child.wait()?),
                Source::Memory => self.report_oom_kills()?,
                Source::Stream(number) => self.pump(number, events)?,
            }
        }
        Ok(())
    }

    fn wait(&self) -> Result<Vec<(Source, PollFlags)>> {
        let mut watched = vec![(Source::Host, self.connection.as_fd(), PollFlags::IN)];
        if self.exit.is_none() {
            watched.push((Source::Child, self.child.as_fd(), PollFlags::IN));
            let requests = self.duties.map(|duties| duties.requests.as_fd());
            watched.extend(requests.map(|fd| (Source::SessionRequests, fd, PollFlags::IN)));
        }
        if let Some(events) = &self.memory_events {
            watched.push((Source::Memory, events.as_fd(), PollFlags::PRI));
        }
        for (&number, stream) in &self.streams {
            let interest = stream.interest();
            watched.extend(interest.map(|(fd, events)| (Source::Stream(number), fd, events)));
        }
        let to_poll = |&(_, fd, events)| PollFd::from_borrowed_fd(fd, events);
        let mut fds: Vec<_> = watched.iter().map(to_poll).collect();
        sys::poll(&mut fds, None)?;
        let results = watched.iter().zip(&fds).map(|(w, fd)| (w.0, fd.revents()));
        Ok(results.filter(|(_, events)| !events.is_empty()).collect())
    }

    fn listen(&mut self) -> Result<()> {
        self.inbox.reserve(MAX_CHUNK);
        let len = rustix::io::read(self.connection, spare_capacity(&mut self.inbox))?;
        ensure!(len > 0, "the host has gone");
        let mut used = 0;
        while let Some((message, len)) = decode(&self.inbox[used..])? {
            used += len;
            self.obey(message)?;
        }
        self.inbox.drain(..used);
        Ok(())
    }

    fn obey(&mut self, message: ToProcess) -> Result<()> {
        match message {
            ToProcess::Stream(number, event) => {
                if let Some(stream) = self.streams.get_mut(&number) {
                    stream.accept(event);
                    self.pump(number, PollFlags::OUT)?;
                }
            }
            // It fails only for a child that has ended, or a number that is no signal.
            ToProcess::Signal(signal) => drop(process::signal(self.child.as_fd(), signal)),
            ToProcess::Resize(size) => self.streams.values().for_each(|s| s.resize(size)),
        }
        Ok(())
    }

    fn pump(&mut self, number: u32, ready: PollFlags) -> Result<()> {
        let stream = self.streams.get_mut(&number);
        for event in stream.into_iter().flat_map(|stream| stream.pump(ready)) {
            let frame = encode(&FromProcess::Stream(number, event))?;
            self.connection.write_all(&frame)?;
        }
        Ok(())
    }

    fn report_oom_kills(&mut self) -> Result<()> {
        let Some(events) = &self.memory_events else {
            return Ok(());
        };
        let kills = cgroup::counter(&events.read()?, "oom_kill");
        if kills > std::mem::replace(&mut self.oom_kills, kills) {
            send(&mut self.connection, &FromProcess::OutOfMemory)?;
        }
        Ok(())
    }
}
