//! sd_notify, as runc does it: the container gets a socket of its own, and its `READY=1` is passed
//! on to the service manager.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use runxc_error::{Context, Error, Result};
use runxc_ipc::channel::{send_bytes, with_address};
use runxc_spec::Plan;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, SocketAddrUnix};

use crate::container::Container;
use crate::store::{NOTIFY_SOCKET, StateDir};

const PLACE: &str = "/run/notify";
const BARRIER_LIMIT: Duration = Duration::from_secs(30);

/// Adds the volume and the variable that lead to the socket.
pub fn add_socket(plan: &mut Plan, dir: &StateDir) {
    plan.add_read_only_volume(dir.notify_dir(), PLACE);
    let variable = format!("NOTIFY_SOCKET={PLACE}/{NOTIFY_SOCKET}");
    plan.guest.process.env.push(variable.into_bytes().into());
}

/// Makes the volume, if the plan has it.
pub fn prepare(plan: &Plan, dir: &StateDir) -> Result<()> {
    let dir = dir.notify_dir();
    if !plan.volumes().any(|(_, source)| source == dir) {
        return Ok(());
    }
    let made = fs::create_dir(&dir)
        .and_then(|()| fs::set_permissions(&dir, Permissions::from_mode(0o755)));
    made.context(format_args!("cannot make {}", dir.display()))
}

/// Waits for one container to be ready.
pub struct Notifier {
    socket: UnixDatagram,
    manager: UnixDatagram,
    proxy: OwnedFd,
}

impl Container {
    /// Call it before [`start`](Self::start). `manager` is the value of `NOTIFY_SOCKET`. `None` for
    /// a container that was not made to [notify](crate::ContainerBuilder::notifying).
    pub fn notifier(&self, manager: &OsStr) -> Result<Option<Notifier>> {
        let dir = self.dir.notify_dir();
        if !dir.exists() {
            return Ok(None);
        }
        let open = || {
            let (socket, path) = (UnixDatagram::unbound()?, dir.join(NOTIFY_SOCKET));
            with_address(&path, |address| net::bind(&socket, address))?;
            fs::set_permissions(&path, Permissions::from_mode(0o777))?;
            let address = match manager.as_bytes() {
                [b'@', name @ ..] => SocketAddrUnix::new_abstract_name(name),
                path => SocketAddrUnix::new(path),
            };
            let manager = UnixDatagram::unbound()?;
            net::connect(&manager, &address?)?;
            io::Result::Ok((socket, manager))
        };
        let (socket, manager) = open().context(format_args!(
            "cannot use NOTIFY_SOCKET {}",
            manager.display()
        ))?;
        let proxy = self
            .record
            .proxy
            .and_then(|proxy| proxy.open())
            .ok_or(Error::NotRunning)?;
        Ok(Some(Notifier {
            socket,
            manager,
            proxy,
        }))
    }
}

impl Notifier {
    /// Returns once the container is ready, or has ended. `main_pid` stands for it from then on.
    pub fn pass_on(self, main_pid: i32) -> Result<()> {
        let relay = || {
            if !self.wait_until_ready()? {
                return Ok(());
            }
            self.manager.send(b"READY=1\n")?;
            self.manager
                .send(format!("MAINPID={main_pid}\n").as_bytes())?;
            // systemd finds the unit by the sender, which must not exit until it has.
            let (mut ours, theirs) = UnixStream::pair()?;
            send_bytes(self.manager.as_fd(), b"BARRIER=1", &[theirs.as_fd()])?;
            drop(theirs);
            ours.set_read_timeout(Some(BARRIER_LIMIT))?;
            // One that keeps the descriptor has had time enough.
            let _ = ours.read(&mut [0]);
            io::Result::Ok(())
        };
        relay().context("cannot notify the service manager")
    }

    fn wait_until_ready(&self) -> io::Result<bool> {
        let mut message = [0; 4096];
        loop {
            let mut fds = [self.socket.as_fd(), self.proxy.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if fds[0].revents().is_empty() {
                return Ok(false);
            }
            let len = self.socket.recv(&mut message)?;
            if message[..len]
                .split(|&byte| byte == b'\n')
                .any(|line| line == b"READY=1")
            {
                return Ok(true);
            }
        }
    }
}
