//! Carries a container's Unix sockets and FIFOs across to the host, and its inherited sockets.

mod fifos;
mod inherited;
mod listeners;
mod nodes;

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use runxc_error::{Context, Error, Result};
use runxc_monitor::{Client, TIME_LIMIT};
use runxc_protocol::{Progress, SocketAnswer, SocketCall, Task, receive, send};
use runxc_spec::{HostMount, Rights, Rootfs};
use runxc_sys::mount::{self, Depth};
use runxc_sys::privileges;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::io::{Errno, retry_on_intr};
use rustix::thread::{CapabilitySet, UnshareFlags};

pub use self::inherited::Inherited;
use self::nodes::Nodes;
use crate::namespaces::unshare;

/// Further calls of the guest fail with `EAGAIN`, and further clients on the host wait.
const MAX_RELAYS: usize = 256;

/// The relay of a container that has a volume in which there can be a socket or a FIFO.
pub struct Sockets {
    /// A detached mount, so that its ".." leads nowhere.
    proc_self_fd: OwnedFd,
}

/// Its thread has kept the rights that it needs, and waits.
pub struct Prepared {
    first_offer: mpsc::Sender<UnixStream>,
    guest: Guest,
}

/// One container.
#[derive(Clone)]
pub struct Guest {
    monitor: Arc<Client>,
    id: String,
    /// Each thread that relays for it has a copy.
    relays: Arc<()>,
}

impl Sockets {
    /// Call this while the host's files are in sight.
    pub fn open(rootfs: &Rootfs) -> Result<Option<Self>> {
        let may_hold_one = |mount: &HostMount| match mount {
            HostMount::Volume { source, .. } => (source.metadata()).is_ok_and(|it| !it.is_file()),
            _ => false,
        };
        let proc_self_fd = rootfs
            .mounts
            .iter()
            .any(may_hold_one)
            .then(|| mount::clone("/proc/self/fd", Depth::Top));
        let proc_self_fd = proc_self_fd
            .transpose()
            .context("cannot open /proc/self/fd")?;
        Ok(proc_self_fd.map(|proc_self_fd| Self { proc_self_fd }))
    }

    /// Call this in the container's root, before privileges are dropped.
    pub fn prepare(self, guest: &Guest, rights: Rights) -> Result<Prepared> {
        let root = File::open("/").context("cannot open the container's root")?;
        let guest = guest.clone();
        let ((first_offer, offered), (confined, is_confined)) = (mpsc::channel(), mpsc::channel());
        let (nodes, same_guest) = (Nodes { root, rights }, guest.clone());
        let work = move || {
            let _ = confined.send(self.confine(&nodes.rights));
            if let Ok(offer) = offered.recv() {
                same_guest.serve(offer, &Arc::new(nodes));
            }
        };
        thread::Builder::new()
            .name("sockets".into())
            .spawn(work)
            .context("cannot start a thread")?;
        is_confined.recv().map_err(Error::flatten)??;
        Ok(Prepared { first_offer, guest })
    }

    /// `connect` takes no descriptor, so this thread names sockets by their numbers in /proc.
    fn confine(self, rights: &Rights) -> Result<()> {
        unshare(UnshareFlags::FS)?;
        // The guest has applied its own.
        rustix::process::umask(Mode::empty());
        rustix::process::fchdir(&self.proc_self_fd).context("cannot enter /proc/self/fd")?;
        let needed = CapabilitySet::DAC_OVERRIDE | CapabilitySet::SETUID | CapabilitySet::SETGID;
        let ids = (rights.uid, rights.gid);
        privileges::act_as(ids, &rights.groups, rights.capabilities() & needed)
            .context("cannot drop privileges")
    }
}

impl Prepared {
    /// Returns once the guest can call. An older guest-init or kernel cannot, and refuses the offer.
    pub fn start(self) {
        if let Some(offer) = self.guest.offer() {
            // The thread ends only after this.
            let _ = self.first_offer.send(offer);
        }
    }
}

impl Guest {
    pub fn new(monitor: &Arc<Client>, id: &str) -> Self {
        Self {
            monitor: monitor.clone(),
            id: id.into(),
            relays: Arc::default(),
        }
    }

    fn offer(&self) -> Option<UnixStream> {
        self.open(&Task::OfferSocket {
            id: self.id.clone(),
        })
    }

    /// For a task that keeps its connection.
    fn open(&self, task: &Task) -> Option<UnixStream> {
        let mut connection = self.monitor.guest(TIME_LIMIT).ok()?;
        send(&mut connection, task).ok()?;
        let is_kept = matches!(receive(&mut connection), Ok(Progress::Done));
        connection
            .set_read_timeout(None)
            .and(connection.set_write_timeout(None))
            .ok()?;
        is_kept.then_some(connection)
    }

    fn serve(&self, first: UnixStream, nodes: &Arc<Nodes>) {
        for mut guest in [first]
            .into_iter()
            .chain(std::iter::from_fn(|| self.offer()))
        {
            let Ok(call) = receive::<SocketCall>(&mut guest) else {
                return;
            };
            if self.is_full() {
                let errno = Errno::AGAIN.raw_os_error();
                let _ = send(&mut guest, &SocketAnswer { errno });
                continue;
            }
            let (nodes, container) = (nodes.clone(), self.clone());
            // A failure closes the connection, which is all that the guest needs to know.
            let _ = thread::Builder::new().spawn(move || nodes.relay(&call, &guest, &container));
        }
    }

    fn is_full(&self) -> bool {
        Arc::strong_count(&self.relays) > MAX_RELAYS
    }
}

fn answer<T>(mut guest: &UnixStream, outcome: &io::Result<T>) -> io::Result<()> {
    let errno = outcome
        .as_ref()
        .err()
        .map(|error| error.raw_os_error().unwrap_or(libc::EIO));
    send(
        &mut guest,
        &SocketAnswer {
            errno: errno.unwrap_or(0),
        },
    )
    .map_err(io::Error::other)
}

/// Waits for input on `fd`, and returns its events. `None` if the guest ends the connection first.
fn wait_for(
    fd: impl AsFd,
    guest: &UnixStream,
    limit: Option<Duration>,
) -> io::Result<Option<PollFlags>> {
    let mut fds = [
        PollFd::new(guest, PollFlags::IN),
        PollFd::new(&fd, PollFlags::IN),
    ];
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    retry_on_intr(|| poll(&mut fds, limit.as_ref()))?;
    Ok(fds[0].revents().is_empty().then(|| fds[1].revents()))
}

/// Copies both ways, and passes each end of input on.
fn join(guest: &UnixStream, server: &UnixStream) -> io::Result<()> {
    let pass = |mut from: &UnixStream, mut to: &UnixStream| {
        // Through a trait object, so that it is not a splice.
        let whole = io::copy(&mut from as &mut dyn io::Read, &mut to).is_ok();
        let _ = to.shutdown(Shutdown::Write);
        if !whole {
            let _ = from.shutdown(Shutdown::Read);
        }
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || pass(server, guest))?;
        pass(guest, server);
        Ok(())
    })
}
