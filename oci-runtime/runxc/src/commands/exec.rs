use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use runxc_lifecycle::{Bytes, Foreground, ProcessSpec, Runtime, Status};

use super::create::Connection;
use crate::logging;

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    connection: Connection,
    /// Take the whole process from this JSON file
    #[arg(short, long, value_name = "FILE")]
    process: Option<PathBuf>,
    /// Return once the process has started
    #[arg(short, long)]
    detach: bool,
    /// Give the process a terminal
    #[arg(short, long)]
    tty: bool,
    /// Working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<OsString>,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<OsString>,
    /// Run as this user
    #[arg(short, long, value_name = "UID[:GID]")]
    user: Option<String>,
    /// Add a supplementary group
    #[arg(short = 'g', long, value_name = "GID")]
    additional_gids: Vec<u32>,
    /// Add a capability, such as CAP_NET_RAW
    #[arg(short, long, value_name = "NAME")]
    cap: Vec<String>,
    /// Forbid gaining privileges
    #[arg(long)]
    no_new_privs: bool,
    /// If the container is paused, wait until it is resumed
    #[arg(long)]
    ignore_paused: bool,
    /// Accepted for runc's sake: the guest has no security modules
    #[arg(long, hide = true)]
    apparmor: Option<String>,
    /// Accepted for runc's sake: the guest has no security modules
    #[arg(long, hide = true)]
    process_label: Option<String>,
    /// The container, and then the command
    #[arg(required = true, trailing_var_arg = true, value_names = ["ID", "COMMAND"], num_args = 1..)]
    words: Vec<OsString>,
}

impl Exec {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let id = self.words[0].to_string_lossy();
        let mut container = runtime.open(&id)?;
        while self.ignore_paused && container.status() == Status::Paused {
            container.stops_within(Duration::from_millis(100));
            container = runtime.open(&id)?;
        }
        let process = match &self.process {
            Some(path) => ProcessSpec::load(path)?,
            None => self.adapt(container.process()?)?,
        };
        let terminal = process.terminal && self.connection.console_socket.is_none();
        let foreground = (!self.detach).then(Foreground::begin).transpose()?;
        let pid = container.exec_with(
            process,
            &self.connection.launch(self.detach),
            logging::proxy_io()?,
        )?;
        Ok(foreground.map_or(Ok(0), |foreground| foreground.wait(pid, terminal))?)
    }

    fn adapt(&self, mut process: ProcessSpec) -> Result<ProcessSpec> {
        let bytes = |word: &OsString| Bytes::from(word.clone().into_vec());
        let command = match &self.words[1..] {
            [dashes, command @ ..] if dashes == "--" => command,
            command => command,
        };
        ensure!(!command.is_empty(), "exec needs a command, or --process");
        process.args = Some(command.iter().map(bytes).collect());
        process.terminal = self.tty;
        process.no_new_privileges |= self.no_new_privs;
        process.cwd = self.cwd.as_ref().map_or(process.cwd, bytes);
        process
            .env
            .get_or_insert_default()
            .extend(self.env.iter().map(bytes));
        process
            .user
            .additional_gids
            .get_or_insert_default()
            .extend(&self.additional_gids);
        for name in &self.cap {
            process.add_capability(name);
        }
        if let Some(user) = &self.user {
            let number = |text: &str| {
                text.parse()
                    .with_context(|| format!("invalid --user {user:?}"))
            };
            match user.split_once(':') {
                Some((uid, gid)) => {
                    (process.user.uid, process.user.gid) = (number(uid)?, number(gid)?)
                }
                None => process.user.uid = number(user)?,
            }
        }
        Ok(process)
    }
}
