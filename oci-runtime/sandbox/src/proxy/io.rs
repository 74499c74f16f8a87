//! What a caller says of a process's streams.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use runxc_error::{Context, Result};
use runxc_sys::report::LogFormat;

/// How a process is connected to its caller.
#[derive(Debug, Default)]
pub struct Launch {
    /// Whether the caller goes away, and so cannot lend its terminal.
    pub detached: bool,
    /// Where to send the master of the process's terminal.
    pub console_socket: Option<PathBuf>,
    /// How many descriptors after 2 the process also gets.
    pub preserve_fds: u32,
    /// Where to write the proxy's process ID.
    pub pid_file: Option<PathBuf>,
}

impl Launch {
    pub fn write_pid(&self, pid: i32) -> Result<()> {
        let Some(path) = &self.pid_file else {
            return Ok(());
        };
        // Engines wait for the file to appear, and then read it once.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let partial = path.with_file_name(format!(".{name}.{pid}"));
        let written =
            fs::write(&partial, pid.to_string()).and_then(|()| fs::rename(&partial, path));
        if written.is_err() {
            // It may never have been made.
            let _ = fs::remove_file(partial);
        }
        written.context(format_args!("cannot write {}", path.display()))
    }
}

/// The descriptors that a proxy gets. By default they are the caller's 0 to 2, and there is no log.
#[derive(Debug, Default)]
pub struct ProxyIo {
    pub(super) stdio: Option<[OwnedFd; 3]>,
    pub(super) log: Option<(OwnedFd, LogFormat)>,
}

impl ProxyIo {
    /// The process's stdin, stdout and stderr.
    pub fn stdio(mut self, stdio: [OwnedFd; 3]) -> Self {
        self.stdio = Some(stdio);
        self
    }

    /// Where the proxy logs why a container was lost, beside writing that to its stderr.
    pub fn log(mut self, log: OwnedFd, format: LogFormat) -> Self {
        self.log = Some((log, format));
        self
    }
}
