//! Accepts the host's connections and carries out their requests.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use runxc_protocol::{
    self as protocol, Exit, FromProcess, Opening, PORT, Progress, READY_PORT, Reply, Request,
    receive_opening, send,
};
use rustix::event::PollFlags;
use rustix::system::{RebootCommand, reboot};

use crate::container::{self, Container};
use crate::session::Session;
use crate::session::requests::{self, SessionRequest};
use crate::threads::{self, Reuse};
use crate::{
    clock, dial, identity, linger, log, network, process_list, resolver, sys, tasks, vsock,
};

/// How long a shutdown waits for the host to take what is left to send.
const FAREWELL: Duration = Duration::from_secs(5);

/// How long a pause waits for the system calls that are under way.
const PAUSE_PATIENCE: Duration = Duration::from_secs(2);

/// How long to wait for memory or descriptors after running out.
const BACK_OFF: Duration = Duration::from_millis(100);

pub fn serve() -> Result<()> {
    let listener = vsock::Listener::bind(PORT).context("listen for the host")?;
    // The attempt is the message, and the host refuses it.
    let _ = vsock::connect_to_host(READY_PORT);
    loop {
        let served = listener.accept().and_then(|connection| match connection {
            Some(connection) => threads::serve(connection, answer),
            None => Ok(()),
        });
        if let Err(error) = served {
            log(&format!("cannot serve a connection: {error}"));
            thread::sleep(BACK_OFF);
        }
    }
}

fn answer(mut connection: File, reuse: Reuse) {
    let result = match receive_opening(&mut connection) {
        Ok(Opening::Request(request)) if is_withdrawn(&request, &connection) => return,
        Ok(Opening::Request(request)) => carry_out(request, &mut connection, reuse),
        Ok(Opening::Task(task)) => return tasks::answer(task, &mut connection),
        Ok(Opening::UnknownTask) => return sys::reply(&mut connection, &Progress::Unsupported),
        Err(protocol::Error::Closed) => return,
        Err(error) => Err(error.into()),
    };
    let reply = result.unwrap_or_else(|e| Some(Reply::Failed(sys::failure(&e))));
    if let Some(reply) = reply {
        sys::reply(&mut connection, &reply);
    }
}

/// The host has given up while the VM stood still, and has reported that the request failed.
fn has_hung_up(connection: &File) -> bool {
    sys::wait_for(connection.as_fd(), PollFlags::RDHUP, Some(Duration::ZERO)).unwrap_or(false)
}

/// A network is better late than never.
fn is_withdrawn(request: &Request, connection: &File) -> bool {
    !matches!(request, Request::SetNetwork(_)) && has_hung_up(connection)
}

/// Returns the reply, unless the request kept its connection and has replied already.
fn carry_out(request: Request, connection: &mut File, reuse: Reuse) -> Result<Option<Reply>> {
    match request {
        Request::Create(spec) => return create(*spec, connection).map(|()| None),
        Request::Exec { id, process } => return exec(&id, &process, connection).map(|()| None),
        Request::Start { id } => container::find(&id)?.start()?,
        Request::Signal { id, signal, all } => container::find(&id)?.signal(signal, all)?,
        Request::Pause { id } => pause(&id, connection)?,
        Request::Resume { id } => container::find(&id)?.cgroup().thaw()?,
        Request::Update { id, resources } => container::find(&id)?.cgroup().limit(&resources)?,
        Request::Processes { id } => {
            let pids = container::find(&id)?.cgroup().pids()?;
            return Ok(Some(Reply::Processes(process_list::describe(&pids))));
        }
        Request::Stats { id } => {
            return Ok(Some(Reply::Stats(container::find(&id)?.cgroup().stats()?)));
        }
        Request::SetNetwork(wanted) => network::apply(wanted)?,
        Request::RelayResolver => return resolver::relay(connection).map(|()| None),
        Request::SetClock(now) => clock::correct(now)?,
        Request::Shutdown => shut_down(connection)?,
        Request::Suspend { id, freeze } => {
            let connection = connection.try_clone()?;
            let request = SessionRequest::Suspend { connection, freeze };
            let container = container::find(&id)?;
            *sys::lock(&container.mapped_files) = Default::default();
            sys::log_failure("start spare threads", threads::start_spares(answer));
            sys::log_failure("prepare for a snapshot", identity::prepare());
            return container.session.send(request).map(|()| None);
        }
        Request::Attach { id, arrival } => {
            let container = container::find(&id)?;
            let request = SessionRequest::Attach(connection.try_clone()?, arrival);
            // First, so that the host's next request finds this thread whichever runs sooner.
            reuse.allow();
            return container.session.send(request).map(|()| None);
        }
        Request::Dial { port } => {
            dial::relay(connection, port)?;
            reuse.allow();
            return Ok(None);
        }
        Request::Compact => sys::set("/proc/sys/vm/compact_memory", 1)?,
    }
    Ok(Some(Reply::Done))
}

fn pause(id: &str, connection: &File) -> Result<()> {
    let container = container::find(id)?;
    container.cgroup().freeze(PAUSE_PATIENCE)?;
    // The freeze itself can stall, while a process waits for a volume.
    if has_hung_up(connection) {
        container.cgroup().thaw()?;
    }
    Ok(())
}

fn create(spec: protocol::Container, connection: &mut File) -> Result<()> {
    let _busy = container::Busy::new()?;
    let (messenger, requests) = requests::pair()?;
    let (container, child, streams) = Container::create(spec, messenger)?;
    let mut session = Session::new(connection, &child, streams);
    session.stand_for(container.cgroup(), &requests);
    let exit = session.run(|| container.stop());
    drop(requests);
    container.remove();
    // Whoever kills a container wants it gone at once.
    if exit.is_some_and(|exit| exit != Exit::Signal(libc::SIGKILL as u8))
        && !container::is_any_left()
    {
        linger::wait_for_closed_sockets();
    }
    report(exit, connection);
    Ok(())
}

fn exec(id: &str, process: &protocol::Process, connection: &mut File) -> Result<()> {
    let _busy = container::Busy::new()?;
    let (child, streams) = container::find(id)?.exec(process)?;
    let exit = Session::new(connection, &child, streams).run(|| ());
    report(exit, connection);
    Ok(())
}

/// Sends a session's last message, if the host is still there, and lets the host close first: a
/// closed socket answers late input with a reset, which could overtake the output.
fn report(exit: Option<Exit>, connection: &mut File) {
    if let Some(exit) = exit
        && send(connection, &FromProcess::Exited(exit)).is_ok()
    {
        // A reset ends the wait as well as a close does.
        let _ = io::copy(&mut connection.by_ref(), &mut io::sink());
    }
}

fn shut_down(connection: &mut File) -> Result<()> {
    container::stop_all(FAREWELL);
    if send(connection, &Reply::Done).is_ok() {
        // The VM resets whatever the host does.
        let _ = sys::wait_for(connection.as_fd(), PollFlags::IN, Some(FAREWELL));
    }
    reboot(RebootCommand::Restart).context("reset the VM")
}
