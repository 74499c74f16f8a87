//! Commands that outlive their connections. Output that nobody follows is dropped.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use runxc_protocol::agent::{Command, Event, Selector};
use runxc_protocol::{
    Bytes, Capabilities, Descriptor, Exit, MAX_CHUNK, Process, Stdio, WindowSize, encode, send,
};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::refusal;
use super::user::User;
use crate::container::Container;
use crate::process::{self, Child, Kind};
use crate::sys;

/// Each has a thread, which no limit of the container counts.
const MAX_COMMANDS: usize = 1024;
/// No pipe or terminal holds more. What follows it is a survivor's.
const MAX_LEFT_OVER: usize = 1 << 20;

static RUNNING: Mutex<BTreeMap<u32, Arc<Running>>> = Mutex::new(BTreeMap::new());

pub struct Running {
    pid: u32,
    command: Command,
    child: Child,
    /// A pipe, or the terminal.
    input: Mutex<Option<Arc<OwnedFd>>>,
    /// `None` once it has ended.
    followers: Mutex<Option<Vec<File>>>,
}

/// By stream.
type Outputs = BTreeMap<u32, Arc<OwnedFd>>;

pub fn find(which: &Selector) -> Result<Arc<Running>> {
    let is_it = |running: &&Arc<Running>| match which {
        Selector::Pid(pid) => running.pid == *pid,
        Selector::Tag(tag) => running.command.tag.as_ref() == Some(tag),
    };
    let found = sys::lock(&RUNNING).values().find(is_it).cloned();
    found.ok_or_else(not_running)
}

fn not_running() -> anyhow::Error {
    refusal(ErrorKind::NotFound, "no such command is running")
}

pub fn list(connection: &mut File) -> Result<()> {
    let all: Vec<_> = sys::lock(&RUNNING).values().cloned().collect();
    all.iter().try_for_each(|running| {
        let (pid, command) = (running.pid, running.command.clone().into());
        Ok(send(connection, &Event::Running { pid, command })?)
    })
}

/// Returns once nothing can write to the command's output any more.
pub fn run(container: &Container, command: Command, connection: &File) -> Result<()> {
    let too_many = || format!("{MAX_COMMANDS} commands are running already");
    let has_room = sys::lock(&RUNNING).len() < MAX_COMMANDS;
    ensure!(has_room, refusal(ErrorKind::QuotaExceeded, too_many()));
    let started = container.exec(&describe(container, &command)?);
    let invalid = |error| refusal(ErrorKind::InvalidInput, sys::describe(&error));
    let (child, streams) = started.map_err(invalid)?;
    let (mut input, mut outputs) = (None, Outputs::new());
    for (number, endpoint) in streams.endpoints {
        let fd = Arc::new(endpoint.fd);
        if endpoint.kind != Kind::Output {
            input = Some(fd.clone());
        }
        if endpoint.kind != Kind::Input {
            outputs.insert(number, fd);
        }
    }
    let running = Arc::new(Running {
        pid: pid_in_container(&child)?,
        command,
        child,
        input: Mutex::new(input),
        followers: Mutex::new(Some(Vec::new())),
    });
    sys::lock(&RUNNING).insert(running.pid, running.clone());
    // It runs on without a follower.
    let _ = running.follow(connection);
    let exit = running.relay(&mut outputs);
    sys::lock(&RUNNING).remove(&running.pid);
    running.end(exit?);
    let has_terminal = streams.terminal_slave.is_some();
    drop(running);
    // What it has left in the background would die of a broken pipe.
    while !has_terminal && !outputs.is_empty() {
        let (ready, _) = wait(&outputs, None, None)?;
        ready.iter().for_each(|&n| drop(read(&mut outputs, n)));
    }
    Ok(())
}

fn describe(container: &Container, command: &Command) -> Result<Process> {
    let user = User::find(container, command.user.as_deref())?;
    let (first, account) = (container.first_process(), &user.account);
    let cwd = user.resolve(command.cwd.as_deref().unwrap_or_default());
    let missing = || format!("the directory {cwd:?} does not exist");
    ensure!(user.sees(&cwd), refusal(ErrorKind::InvalidInput, missing()));
    let mut args = command.args.clone();
    if let Some((program, fallback)) = args.first_mut().zip(command.fallback.as_ref())
        && !user.sees(program.as_ref())
    {
        program.clone_from(fallback);
    }
    let entry = |(name, value): (&str, &String)| Bytes::from(format!("{name}={value}"));
    let (home, name) = (&account.home, &account.name);
    let own = [("HOME", home), ("USER", name), ("LOGNAME", name)].map(entry);
    // The last value counts, and the image's are meant for its own user.
    let mut env = match account.uid == first.uid {
        true => [&own, &first.env[..]].concat(),
        false => [&first.env[..], &own].concat(),
    };
    env.extend((command.env.iter()).map(|(name, value)| entry((name, value))));
    let input = match command.has_input {
        true => Descriptor::Input,
        false => Descriptor::Null,
    };
    let bounding = first.capabilities.bounding;
    let held = if account.uid == 0 { bounding } else { 0 };
    Ok(Process {
        args: args.into_iter().map(Bytes::from).collect(),
        env,
        cwd: cwd.into_os_string().into_encoded_bytes().into(),
        uid: account.uid,
        gid: account.gid,
        additional_gids: account.groups.clone(),
        capabilities: Capabilities {
            bounding,
            effective: held,
            permitted: held,
            ..Capabilities::default()
        },
        oom_score_adj: None,
        stdio: Stdio {
            terminal: command.terminal,
            descriptors: vec![input, Descriptor::Output, Descriptor::Output],
        },
        ..first.clone()
    })
}

fn pid_in_container(child: &Child) -> Result<u32> {
    let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", child.as_fd().as_raw_fd()))?;
    let pids = facts.lines().find_map(|line| line.strip_prefix("NSpid:"));
    let innermost = pids.and_then(|pids| pids.split_whitespace().last()?.parse().ok());
    innermost.context("find the command's process ID")
}

/// Returns the streams that are ready, and whether the child has ended.
fn wait(
    outputs: &Outputs,
    child: Option<&Child>,
    until: Option<Instant>,
) -> Result<(Vec<u32>, bool)> {
    let all = outputs.values().map(|fd| fd.as_fd());
    let all = all.chain(child.map(AsFd::as_fd));
    let mut fds = Vec::from_iter(all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
    let limit = until.map(|end| end.saturating_duration_since(Instant::now()));
    sys::poll(&mut fds, limit)?;
    let is_ready = |fd: &PollFd| !fd.revents().is_empty();
    let ready = outputs.keys().zip(&fds).filter(|(_, fd)| is_ready(fd));
    let ready = ready.map(|(number, _)| *number).collect();
    Ok((ready, fds.get(outputs.len()).is_some_and(is_ready)))
}

/// A stream that has ended is removed.
fn read(outputs: &mut Outputs, stream: u32) -> Option<Vec<u8>> {
    // Not zeroed, so that a short line touches one page.
    let mut data = Vec::with_capacity(MAX_CHUNK);
    match rustix::io::read(outputs.get(&stream)?, spare_capacity(&mut data)) {
        Ok(1..) => return Some(data),
        Err(Errno::AGAIN | Errno::INTR) => {}
        _ => drop(outputs.remove(&stream)),
    }
    None
}

impl Running {
    /// Until the command has ended, and all that it wrote is sent.
    fn relay(&self, outputs: &mut Outputs) -> Result<Exit> {
        let limit = self.command.time_limit;
        let mut deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        loop {
            let (ready, has_ended) = wait(outputs, Some(&self.child), deadline)?;
            if has_ended {
                break;
            }
            if deadline.take_if(|end| *end <= Instant::now()).is_some() {
                self.signal(libc::SIGKILL)?;
            }
            ready.into_iter().for_each(|n| _ = self.pass_on(outputs, n));
        }
        for stream in Vec::from_iter(outputs.keys().copied()) {
            let mut left = MAX_LEFT_OVER;
            while let Some(len) = self.pass_on(outputs, stream).filter(|&len| len < left) {
                left -= len;
            }
        }
        Ok(self.child.wait()?)
    }

    fn pass_on(&self, outputs: &mut Outputs, stream: u32) -> Option<usize> {
        let data = Bytes::from(read(outputs, stream)?);
        let (len, frame) = (data.len(), encode(&Event::Output { stream, data }).ok()?);
        let mut followers = sys::lock(&self.followers);
        (followers.as_mut()?).retain_mut(|follower| follower.write_all(&frame).is_ok());
        Some(len)
    }

    fn end(&self, exit: Exit) {
        let frames = [Event::Exited(exit), Event::Done].map(|event| encode(&event));
        let frames = Vec::from_iter(frames.into_iter().flatten()).concat();
        let followers = sys::lock(&self.followers).take();
        for mut follower in followers.into_iter().flatten() {
            // One that has gone needs no news.
            let _ = follower.write_all(&frames);
        }
    }

    pub fn follow(&self, mut connection: &File) -> Result<()> {
        let mut followers = sys::lock(&self.followers);
        let followers = followers.as_mut().ok_or_else(not_running)?;
        // A quiet command would otherwise keep every connection that has gone.
        let now = Some(Default::default());
        followers.retain(|it| !sys::wait_for(it.as_fd(), PollFlags::RDHUP, now).unwrap_or(false));
        followers.push(connection.try_clone()?);
        Ok(send(&mut connection, &Event::Started { pid: self.pid })?)
    }

    fn input(&self) -> Result<Arc<OwnedFd>> {
        let closed = || refusal(ErrorKind::InvalidInput, "the command's stdin is not open");
        sys::lock(&self.input).clone().ok_or_else(closed)
    }

    pub fn write(&self, mut data: &[u8]) -> Result<()> {
        let input = self.input()?;
        while !data.is_empty() {
            match rustix::io::write(&input, data) {
                Err(Errno::AGAIN) => {
                    let room = PollFd::new(&input, PollFlags::OUT);
                    let mut fds = [room, PollFd::new(&self.child, PollFlags::IN)];
                    sys::poll(&mut fds, None)?;
                    ensure!(fds[1].revents().is_empty(), not_running());
                }
                written => data = &data[written.context("write to the command")?..],
            }
        }
        Ok(())
    }

    pub fn close_input(&self) -> Result<()> {
        let advice = || {
            refusal(
                ErrorKind::InvalidInput,
                "send Ctrl-D to end a terminal's input",
            )
        };
        ensure!(self.command.terminal.is_none(), advice());
        *sys::lock(&self.input) = None;
        Ok(())
    }

    /// The command leads a process group, and a shell does not pass signals on to that.
    pub fn signal(&self, signal: i32) -> Result<()> {
        // SAFETY: kill takes no pointer.
        sys::check(unsafe { libc::kill(-self.child.pid(), signal) })
            .context("signal the command")?;
        Ok(())
    }

    pub fn resize(&self, size: WindowSize) -> Result<()> {
        let refused = || refusal(ErrorKind::InvalidInput, "the command has no terminal");
        ensure!(self.command.terminal.is_some(), refused());
        Ok(process::resize(self.input()?, size)?)
    }
}
