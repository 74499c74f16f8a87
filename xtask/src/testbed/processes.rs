//! The testbed's emulator and file servers, and what they say.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::command::Run;

/// They end when this is dropped, or when the thread that made it ends.
pub struct Running {
    children: Vec<Child>,
    /// The console, and their own messages.
    log: File,
}

impl Running {
    pub fn new() -> Result<Self> {
        Ok(Self {
            children: Vec::new(),
            log: tempfile::tempfile()?,
        })
    }

    pub fn is_whole(&mut self) -> bool {
        (self.children.iter_mut()).all(|child| matches!(child.try_wait(), Ok(None)))
    }

    pub fn spawn(&mut self, command: &mut Command) -> Result<()> {
        let child = command
            .stdin(Stdio::null())
            .stdout(self.log.try_clone()?)
            .stderr(self.log.try_clone()?)
            .process_group(0)
            .die_with_parent()
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        self.children.push(child);
        Ok(())
    }

    /// Stops the machine and returns its log.
    pub fn log(&mut self) -> String {
        self.stop();
        let mut bytes = Vec::new();
        if let Err(error) = self
            .log
            .rewind()
            .and_then(|()| self.log.read_to_end(&mut bytes))
        {
            return format!("(unreadable: {error})");
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn stop(&mut self) {
        for mut child in self.children.drain(..).rev() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}
