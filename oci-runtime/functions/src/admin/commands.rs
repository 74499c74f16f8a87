//! `runxc-fn deploy`, `list`, `logs` and `remove`.

use std::io::{ErrorKind, Write, stderr, stdout};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Args, Subcommand};
use hyper::Method;
use runxc_image::Reference;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use super::Step;
use super::client::request;
use crate::config::Name;
use crate::functions::Summary;
use crate::support::{progress_bar, say};

#[derive(Subcommand)]
pub enum Command {
    /// Start a function, or a new version of one, on a running host
    Deploy(Box<Deploy>),
    /// List the functions of a running host
    List {
        #[command(flatten)]
        host: Host,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a function's latest output
    Logs {
        #[command(flatten)]
        target: Target,
        /// Go on printing
        #[arg(short, long)]
        follow: bool,
    },
    /// Remove a deployed function, once its requests are answered
    Remove(Target),
}

#[derive(Args)]
pub struct Host {
    /// The file that the host was started with
    #[arg(
        short,
        long,
        value_name = "FILE",
        env = "RUNXC_FN_CONFIG",
        default_value = "/etc/runxc/functions.toml"
    )]
    config: PathBuf,
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    host: Host,
    /// The function's name
    #[arg(value_parser = |text: &str| Name::try_from(text.to_owned()))]
    name: Name,
}

#[derive(Args)]
#[command(group = ArgGroup::new("root").required(true))]
pub struct Deploy {
    #[command(flatten)]
    target: Target,
    /// A registry reference, an OCI layout or an archive
    #[arg(long, group = "root", value_parser = |text: &str| Reference::try_from(text.to_owned()))]
    image: Option<Reference>,
    /// A directory to use as the root
    #[arg(long, group = "root", value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// An OCI bundle
    #[arg(long, group = "root", value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// An environment variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = split)]
    env: Vec<(String, String)>,
    /// A directory of the host, read-only
    #[arg(short, long, value_name = "DIR:PLACE")]
    volume: Vec<String>,
    /// Any other key of a function, such as memory=1g or port=80
    #[arg(long, value_name = "KEY=VALUE", value_parser = split)]
    set: Vec<(String, String)>,
    /// The command, in place of the image's
    #[arg(last = true)]
    command: Vec<String>,
}

fn split(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((key.into(), value.into()))
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let result = match self {
            Self::Deploy(deploy) => deploy.run().await,
            Self::List { host, json } => list(&host.config, json).await,
            Self::Logs { target, follow } => target.logs(follow).await,
            Self::Remove(target) => target
                .request(Method::DELETE, "", String::new())
                .await
                .map(drop),
        };
        // As after `| head`.
        let is_cut = |error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe;
        result.or_else(|error| {
            error
                .downcast_ref()
                .is_some_and(is_cut)
                .then_some(())
                .ok_or(error)
        })
    }
}

impl Target {
    async fn request(
        &self,
        method: Method,
        rest: &str,
        body: String,
    ) -> Result<impl AsyncBufReadExt + Unpin + use<>> {
        request(
            &self.host.config,
            method,
            &format!("/functions/{}{rest}", self.name.0),
            body,
        )
        .await
    }

    async fn logs(&self, follow: bool) -> Result<()> {
        let mut log = self
            .request(
                Method::GET,
                &format!("/logs?follow={follow}"),
                String::new(),
            )
            .await?;
        let mut bytes = Vec::with_capacity(64 << 10);
        while log.read_buf(&mut bytes).await? > 0 {
            stdout().write_all(&bytes).and_then(|()| stdout().flush())?;
            bytes.clear();
        }
        Ok(())
    }
}

impl Deploy {
    /// Paths start from this program's directory, not from the host's.
    fn keys(&self) -> Result<Value> {
        let mut keys = json!({"env": {}, "volumes": {}});
        if let Some(mut image) = self.image.clone() {
            image.settle(&absolute(".")?);
            keys["image"] = image.to_string().into();
        }
        for (key, path) in [("rootfs", &self.rootfs), ("bundle", &self.bundle)] {
            keys[key] = serde_json::to_value(path.as_ref().map(absolute).transpose()?)?;
        }
        for (name, value) in &self.env {
            keys["env"][name] = json!(value);
        }
        for volume in &self.volume {
            let (dir, place) =
                (volume.split_once(':')).with_context(|| format!("{volume:?} is not DIR:PLACE"))?;
            keys["volumes"][place.trim_end_matches(":ro")] = serde_json::to_value(absolute(dir)?)?;
        }
        keys["command"] = json!(Some(&self.command).filter(|it| !it.is_empty()));
        for (key, value) in &self.set {
            keys[key] = serde_json::from_str(value).unwrap_or(json!(value));
        }
        Ok(keys)
    }

    async fn run(&self) -> Result<()> {
        let (name, keys) = (&self.target.name.0, self.keys()?.to_string());
        let (mut steps, bar) = (
            self.target.request(Method::PUT, "", keys).await?.lines(),
            progress_bar(name),
        );
        while let Some(line) = steps.next_line().await? {
            match serde_json::from_str(&line)? {
                Step::Pulling(progress) => bar(progress),
                Step::Output(text) => stderr().write_all(text.as_bytes())?,
                Step::Deployed(_) => {
                    say(format_args!("{name} is deployed"));
                    return Ok(());
                }
                Step::Failed(cause) => bail!("{cause}; nothing has changed"),
            }
        }
        bail!("the host has ended")
    }
}

async fn list(config: &Path, as_json: bool) -> Result<()> {
    let mut text = String::new();
    (request(config, Method::GET, "/functions", String::new())
        .await?
        .read_to_string(&mut text))
    .await?;
    if as_json {
        return Ok(writeln!(stdout(), "{text}")?);
    }
    let all: Vec<Summary> = serde_json::from_str(&text)?;
    let width = all.iter().map(|it| it.name.len()).fold(4, usize::max);
    let row = |[name, status, count, since, last]: [&str; 5]| {
        writeln!(
            stdout(),
            "{name:width$}  {status:8}  {count:9}  {since:20}  {last}"
        )
    };
    row(["NAME", "STATUS", "INSTANCES", "SINCE", "IMAGE"])?;
    for it in all {
        let [since, last] =
            [it.since, it.error.or(it.image)].map(|text| text.unwrap_or("-".into()));
        row([
            &it.name,
            &it.status,
            &it.instances.to_string(),
            &since,
            &last,
        ])?;
    }
    Ok(())
}
