//! Carries a guest process's streams and signals until it exits.

use std::os::unix::net::UnixStream;

use runxc_protocol::{Error, Session};
use runxc_sys::signals::Blocked;

use super::Streams;
use super::streams::window_size;

/// The status of a process that SIGKILL ended.
pub const KILLED: u8 = 128 + libc::SIGKILL as u8;

pub struct Relay {
    /// `Create` or `Exec` has succeeded on it.
    pub connection: UnixStream,
    pub streams: Streams,
    pub signals: Blocked,
}

impl Relay {
    /// Returns the exit status once all output is written.
    pub fn run(self, on_oom: impl FnMut()) -> Result<u8, Error> {
        let mut session = Session::new(self.connection)?;
        let (remote, signals) = (session.remote(), self.signals);
        let terminal = self.streams.attach(&mut session)?;
        std::thread::Builder::new().spawn(move || {
            loop {
                // If a message cannot be sent, the session ends, and says why.
                let received = signals.next();
                if let Some(terminal) = terminal
                    .as_ref()
                    .filter(|_| received.signal == libc::SIGWINCH)
                {
                    let _ = remote.resize(window_size(terminal));
                }
                // Of what the host's kernel raises, only a hang-up concerns the guest's process.
                if received.from_process || received.signal == libc::SIGHUP {
                    let _ = remote.signal(received.signal);
                }
            }
        })?;
        Ok(session.wait(on_oom)?.status())
    }
}
