//! Connects the container to the host's Unix sockets in its own tree. The guest is hostile, so this
//! has no more rights than the monitor, and follows no path out of the tree.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::{Arc, mpsc};
use std::thread;

use runxc_error::{Context, Error, Result};
use runxc_monitor::{Client, TIME_LIMIT};
use runxc_protocol::{Datagram, Progress, SocketAnswer, SocketCall, Task, receive, send};
use runxc_spec::{HostMount, Rights, Rootfs};
use runxc_sys::mount::{self, Depth};
use runxc_sys::{beneath, privileges};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::namespaces::unshare;

/// Further calls fail with `EAGAIN`.
const MAX_CONNECTIONS: usize = 256;

/// The relay of a container that has a volume in which there can be a socket.
pub struct Sockets {
    /// A detached mount, so that its ".." leads nowhere.
    proc_self_fd: OwnedFd,
}

/// Its thread has kept the rights that it needs, and waits.
pub struct Prepared {
    first_offer: mpsc::Sender<UnixStream>,
    guest: Guest,
}

#[derive(Clone)]
struct Guest {
    monitor: Arc<Client>,
    id: String,
}

struct Dialler {
    root: File,
    rights: Rights,
}

impl Sockets {
    /// Call this while the host's files are in sight.
    pub fn open(rootfs: &Rootfs) -> Result<Option<Self>> {
        let may_hold_one = |mount: &HostMount| match mount {
            HostMount::Volume { source, .. } => {
                (source.metadata()).is_ok_and(|it| it.is_dir() || it.file_type().is_socket())
            }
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
    pub fn prepare(self, monitor: &Arc<Client>, id: &str, rights: Rights) -> Result<Prepared> {
        let root = File::open("/").context("cannot open the container's root")?;
        let guest = Guest {
            monitor: monitor.clone(),
            id: id.into(),
        };
        let ((first_offer, offered), (confined, is_confined)) = (mpsc::channel(), mpsc::channel());
        let (dialler, same_guest) = (Dialler { root, rights }, guest.clone());
        let work = move || {
            let _ = confined.send(self.confine(&dialler.rights));
            if let Ok(offer) = offered.recv() {
                same_guest.serve(offer, &Arc::new(dialler));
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
    fn offer(&self) -> Option<UnixStream> {
        let mut connection = self.monitor.guest(TIME_LIMIT).ok()?;
        send(
            &mut connection,
            &Task::OfferSocket {
                id: self.id.clone(),
            },
        )
        .ok()?;
        let is_kept = matches!(receive(&mut connection), Ok(Progress::Done));
        connection
            .set_read_timeout(None)
            .and(connection.set_write_timeout(None))
            .ok()?;
        is_kept.then_some(connection)
    }

    fn serve(&self, first: UnixStream, dialler: &Arc<Dialler>) {
        for mut guest in [first]
            .into_iter()
            .chain(std::iter::from_fn(|| self.offer()))
        {
            let Ok(call) = receive::<SocketCall>(&mut guest) else {
                return;
            };
            if Arc::strong_count(dialler) > MAX_CONNECTIONS {
                let errno = Errno::AGAIN.raw_os_error();
                let _ = send(&mut guest, &SocketAnswer { errno });
                continue;
            }
            let dialler = dialler.clone();
            // A failure closes the connection, which is all that the guest needs to know.
            let _ = thread::Builder::new().spawn(move || dialler.relay(&call, guest));
        }
    }
}

impl Dialler {
    fn relay(&self, call: &SocketCall, mut guest: UnixStream) -> io::Result<()> {
        let socket = self.connect(call);
        let errno = socket
            .as_ref()
            .map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |_| 0);
        send(&mut guest, &SocketAnswer { errno }).map_err(io::Error::other)?;
        if call.is_stream {
            return join(&guest, &socket?.into());
        }
        let socket = UnixDatagram::from(socket?);
        while let Ok(Datagram { payload }) = receive(&mut guest) {
            socket.send(&payload)?;
        }
        Ok(())
    }

    fn connect(&self, call: &SocketCall) -> io::Result<OwnedFd> {
        // Servers such as PostgreSQL ask who is calling.
        if self.rights.capabilities().contains(CapabilitySet::SETUID) {
            privileges::act_as((call.uid, call.gid), &[], CapabilitySet::DAC_OVERRIDE)?;
        }
        let node = beneath::open(self.root.as_fd(), OsStr::from_bytes(&call.path).as_ref()).ok();
        let is_meant =
            |node: &OwnedFd| rustix::fs::fstat(node).is_ok_and(|it| it.st_ino == call.inode);
        let node = node.filter(is_meant).ok_or(Errno::CONNREFUSED)?;
        let name = node.as_raw_fd().to_string();
        if call.is_stream {
            return UnixStream::connect(name).map(Into::into);
        }
        let socket = UnixDatagram::unbound()?;
        socket.connect(name).map(|()| socket.into())
    }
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
