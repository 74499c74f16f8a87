//! Passes the host's clients on to a container's socket.

use std::io::{self, Read};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use runxc_protocol::{Caller, Datagram, Listener, MAX_DATAGRAM, Task, send};
use runxc_sys::{BACK_OFF, checked};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, sockopt};

use super::{Guest, answer, join, wait_for};

/// Serves the host's twin of a socket that the container has bound, until that is closed.
pub fn serve_twin(
    socket: OwnedFd,
    (token, is_stream): (u64, bool),
    mut guest: &UnixStream,
    container: &Guest,
) -> io::Result<()> {
    guest.read_exact(&mut [0])?;
    if is_stream {
        net::listen(&socket, libc::SOMAXCONN)?;
    }
    answer(guest, &Ok(()))?;
    while wait_for(&socket, guest, None)?.is_some() {
        if is_stream {
            container.accept(&socket, Listener::Bound(token));
            continue;
        }
        let mut payload = Vec::with_capacity(MAX_DATAGRAM);
        let room = rustix::buffer::spare_capacity(&mut payload);
        net::recv(&socket, room, RecvFlags::empty())?;
        let payload = payload.into();
        send(&mut guest, &Datagram { payload }).map_err(io::Error::other)?;
    }
    Ok(())
}

impl Guest {
    /// Takes the next client of a socket that is ready, if there is room for it.
    pub(super) fn accept(&self, socket: &OwnedFd, listener: Listener) {
        let accepted = match self.is_full() {
            true => Err(Errno::MFILE),
            false => net::accept_with(socket, SocketFlags::CLOEXEC),
        };
        let container = self.clone();
        match accepted {
            // A failure closes the connection, which is all that the client needs to know.
            Ok(client) => {
                drop(thread::Builder::new().spawn(move || container.pass_on(client, listener)))
            }
            Err(Errno::AGAIN | Errno::CONNABORTED) => {}
            // The client is still in the queue.
            Err(_) => thread::sleep(BACK_OFF),
        }
    }

    fn pass_on(&self, client: OwnedFd, listener: Listener) -> io::Result<()> {
        let caller = if sockopt::socket_domain(&client)? == AddressFamily::UNIX {
            let libc::ucred { uid, gid, .. } = credentials(&client)?;
            Caller::Unix { uid, gid }
        } else {
            let client = TcpStream::from(client.try_clone()?);
            client.set_nodelay(true)?;
            Caller::Tcp {
                from: client.peer_addr()?,
                to: client.local_addr()?,
            }
        };
        let guest = self.open(&Task::CallSocket { listener, caller });
        join(&guest.ok_or(Errno::CONNREFUSED)?, &client.into())
    }
}

/// rustix cannot hold the process ID 0, which a client outside this PID namespace has.
fn credentials(client: &OwnedFd) -> io::Result<libc::ucred> {
    let mut found = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let (mut len, place) = (size_of_val(&found) as libc::socklen_t, &raw mut found);
    let fd = client.as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes.
    checked(unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            place.cast(),
            &mut len,
        )
    })?;
    Ok(found)
}
