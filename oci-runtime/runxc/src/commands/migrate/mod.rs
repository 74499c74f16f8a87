//! `migrate send` and `migrate receive`.

mod link;
mod podman;
mod tls;

use std::fs::File;
use std::io::{Write, stderr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use runxc_lifecycle::{Error, Pass, Runtime, SendOptions, Strategy};
use serde_json::json;

use self::link::Endpoint;
use super::create::{Create, Members};
use super::print;
use crate::global::Global;
use crate::logging;

/// The status of a `send` that has left the container paused.
const UNSETTLED: u8 = 3;
const DOWNTIME: Duration = Duration::from_millis(50);
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub enum Migrate {
    /// Hand a running container to a waiting `migrate receive`
    Send(Send),
    /// Wait for one container, and return once it runs here
    Receive(Receive),
}

#[derive(Args)]
pub struct Send {
    /// unix:PATH, tls:HOST:PORT, exec:COMMAND or stdio
    #[arg(long, value_name = "LINK")]
    to: Endpoint,
    #[command(flatten)]
    link: link::Options,
    /// Stop the container once what is left would take this long to copy [default: 50ms, or
    /// less while each pass halves what is left]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    downtime: Option<Duration>,
    /// Stop the container first, and copy its memory once
    #[arg(long, conflicts_with = "downtime")]
    stop_and_copy: bool,
    /// Also move the root and the volumes, unless the destination shares them
    #[arg(long)]
    copy_files: bool,
    /// Move all the containers of its pod. With --podman, ID names the pod
    #[arg(long)]
    pod: bool,
    /// ID is podman's, and the destination's podman takes it over
    #[arg(long)]
    podman: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    id: String,
}

#[derive(Args)]
#[command(mut_arg("id", |id| id.required(false).required_unless_present("podman").default_value_if("podman", "true", "")))]
pub struct Receive {
    /// unix:PATH, tls:ADDRESS:PORT or stdio
    #[arg(long, value_name = "LINK")]
    from: Endpoint,
    #[command(flatten)]
    link: link::Options,
    /// Append the container's output to this file [default: this command's; none with stdio]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Have podman make the container or pod that comes from another podman
    #[arg(long, conflicts_with_all = ["id", "bundle", "member", "output"])]
    podman: bool,
    /// With --podman: replace the files of a volume that this host has already
    #[arg(long, requires = "podman")]
    overwrite: bool,
    #[command(flatten)]
    members: Members,
    #[command(flatten)]
    create: Create,
}

impl Migrate {
    pub fn run(self, global: &Global) -> Result<u8> {
        match self {
            Self::Send(send) => send.run(global),
            Self::Receive(receive) => receive.run(global).map(|()| 0),
        }
    }
}

impl Send {
    fn options(&self, podman: Option<&podman::Source>) -> SendOptions {
        let mut options = SendOptions::from(match self.stop_and_copy {
            true => Strategy::StopAndCopy,
            false => Strategy::Live {
                downtime: self.downtime.unwrap_or(DOWNTIME),
            },
        });
        (options.copies_files, options.takes_pod) = (self.copy_files || self.podman, self.pod);
        options.is_thorough = self.downtime.is_none();
        options.engine = podman.map(podman::Source::description);
        options.addresses = podman.map(|it| it.addresses.clone());
        options
    }

    fn run(self, global: &Global) -> Result<u8> {
        let not_moved = || format!("container {} has not moved", self.id);
        let podman = self
            .podman
            .then(|| podman::Source::find(&self.id, self.pod));
        let podman = podman.transpose().with_context(not_moved)?;
        let mut container = global
            .runtime()
            .open(podman.as_ref().map_or(&self.id, |it| &it.id))?;
        let options = self.options(podman.as_ref());
        if options.addresses.as_ref().is_some_and(Vec::is_empty) {
            log::warn!(
                "it was not given an address with --ip, so it gets another, and its open connections will break"
            );
        }
        let link = self.to.connect(&self.link)?;
        let mut shown: Option<(Instant, u32)> = None;
        let mut show = |pass: Pass| {
            let is_stale = |(time, number): (Instant, _)| {
                number != pass.number || time.elapsed() > PROGRESS_PERIOD
            };
            if !self.quiet && shown.is_none_or(is_stale) {
                shown = Some((Instant::now(), pass.number));
                let _ = stderr().write_all(describe(pass).as_bytes());
            }
        };
        let report = match container.send_with(link, &options, &mut show) {
            Err(error @ Error::Unsettled { .. }) => {
                logging::fatal(&error.into());
                return Ok(UNSETTLED);
            }
            sent => sent.with_context(not_moved)?,
        };
        if let Some(Err(error)) = podman.map(|it| it.remove()) {
            log::warn!("the container has moved, but is not yet removed here: {error:#}");
        }
        let summary = json!({
            "bytes_sent": report.last_pass.bytes_sent,
            "downtime_ms": report.downtime.as_micros() as f64 / 1000.0,
            "passes": report.last_pass.number,
            "throttle_percent": report.last_pass.throttle,
        });
        // It has moved, even if nobody hears of it.
        let _ = match self.to {
            Endpoint::Stdio => writeln!(stderr(), "{summary}").map_err(Into::into),
            _ => print(summary),
        };
        Ok(0)
    }
}

fn describe(pass: Pass) -> String {
    let guest = match (pass.is_last, pass.throttle) {
        (true, _) => "stopped".to_owned(),
        (false, 0) => "running".to_owned(),
        (false, percent) => format!("slowed by {percent}%"),
    };
    let (sent, left) = (pass.bytes_sent >> 20, pass.bytes_left >> 20);
    format!(
        "pass {}: {sent} MiB sent, {left} MiB to go, container {guest}\n",
        pass.number
    )
}

impl Receive {
    fn run(self, global: &Global) -> Result<()> {
        if self.podman {
            let mut podman = podman::Destination::new(self.overwrite);
            return Ok(Runtime::receive_for(
                &mut podman,
                self.from.accept(&self.link)?,
            )?);
        }
        let runtime = global.runtime();
        let builder = self.create.builder(&runtime, global, true)?;
        let config = self.create.bundle.join("config.json");
        File::open(&config).with_context(|| format!("cannot open {}", config.display()))?;
        let null = matches!(self.from, Endpoint::Stdio).then(|| "/dev/null".into());
        let output = self.output.or(null).map(|path: PathBuf| {
            let file = File::options().append(true).create(true).open(&path);
            file.with_context(|| format!("cannot open {}", path.display()))
        });
        let output = output.transpose()?;
        // With this process's descriptors, the container would keep an ssh session open.
        let io = || match &output {
            Some(file) => Ok(logging::proxy_io()?.stdio(
                [
                    File::open("/dev/null")?,
                    file.try_clone()?,
                    file.try_clone()?,
                ]
                .map(Into::into),
            )),
            None => Ok(logging::proxy_io()?),
        };
        let builder = self
            .members
            .add_to(builder.io(io()?), (&runtime, global), io)?;
        let received = builder.receive(self.from.accept(&self.link)?);
        Ok(received.map(drop)?)
    }
}
