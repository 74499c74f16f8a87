//! `migrate send` and `migrate receive`.

mod link;
mod tls;

use std::fs::File;
use std::io::{Write, stderr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use runxc_lifecycle::{Error, Pass, Strategy};
use serde_json::json;

use self::link::Endpoint;
use super::create::Create;
use super::print;
use crate::global::Global;
use crate::logging;

/// The status of a `send` that has left the container paused.
const UNSETTLED: u8 = 3;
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
    /// Stop the container once what is left would take this long to copy
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = humantime::parse_duration)]
    downtime: Duration,
    /// Stop the container first, and copy its memory once
    #[arg(long, conflicts_with = "downtime")]
    stop_and_copy: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    id: String,
}

#[derive(Args)]
pub struct Receive {
    /// unix:PATH, tls:ADDRESS:PORT or stdio
    #[arg(long, value_name = "LINK")]
    from: Endpoint,
    #[command(flatten)]
    link: link::Options,
    /// Append the container's output to this file [default: this command's; none with stdio]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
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
    fn run(self, global: &Global) -> Result<u8> {
        let mut container = global.runtime().open(&self.id)?;
        let link = self.to.connect(&self.link)?;
        let strategy = match self.stop_and_copy {
            true => Strategy::StopAndCopy,
            false => Strategy::Live {
                downtime: self.downtime,
            },
        };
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
        let report = match container.send(link, strategy, &mut show) {
            Err(error @ Error::Unsettled { .. }) => {
                logging::fatal(&error.into());
                return Ok(UNSETTLED);
            }
            sent => sent.with_context(|| format!("container {} has not moved", self.id))?,
        };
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
        let runtime = global.runtime();
        let builder = self.create.builder(&runtime, global, true)?;
        let config = self.create.bundle.join("config.json");
        File::open(&config).with_context(|| format!("cannot open {}", config.display()))?;
        let null = matches!(self.from, Endpoint::Stdio).then(|| "/dev/null".into());
        let output = self.output.or(null).map(|path: PathBuf| {
            let file = File::options().append(true).create(true).open(&path);
            file.with_context(|| format!("cannot open {}", path.display()))
        });
        let mut io = logging::proxy_io()?;
        // With this process's descriptors, the container would keep an ssh session open.
        if let Some(output) = output.transpose()? {
            io = io.stdio([File::open("/dev/null")?, output.try_clone()?, output].map(Into::into));
        }
        let received = builder.io(io).receive(self.from.accept(&self.link)?);
        Ok(received.map(drop)?)
    }
}
