//! One file for each thing that can be done to a container.

mod arrive;
mod checkpoint;
mod create;
mod delete;
mod exec;
mod inspect;
mod kill;
mod pause;
mod start;
mod update;

use std::fs;
use std::path::PathBuf;

pub use arrive::Arrival;
pub use create::Options;
pub use update::read_resources;

use crate::error::{Context, Result};

/// How a process is connected to its caller, whose descriptors 0 to 2 it takes.
#[derive(Debug, Default)]
pub struct Launch {
    /// Whether the caller goes away, and so cannot lend its terminal.
    pub detached: bool,
    /// Where to send the master of the process's terminal.
    pub console_socket: Option<PathBuf>,
    /// How many descriptors after 2 the process also gets.
    pub preserve_fds: u32,
    /// Where to write the stand-in's process ID.
    pub pid_file: Option<PathBuf>,
}

impl Launch {
    fn write_pid(&self, pid: i32) -> Result<()> {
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
