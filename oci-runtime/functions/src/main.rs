//! Serves HTTP functions from clones of warm containers.

#![forbid(unsafe_code)]

mod bundle;
mod config;
mod exchange;
mod metrics;
mod pool;
mod refusal;
mod server;
mod upstream;
mod warm_up;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{Write, stderr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use runxc_lifecycle::{Bridge, Template};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::task::JoinSet;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::pool::Pool;
use crate::server::Server;

/// Serves HTTP functions from clones of warm containers
#[derive(Parser)]
#[command(name = "runxc-fn", version)]
struct Cli {
    /// Only check the file
    #[arg(long)]
    check: bool,
    /// The TOML file that names the functions
    config: PathBuf,
}

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// A closed stderr is no reason to stop serving.
fn say(message: impl Display) {
    let _ = stderr().write_all(format!("runxc-fn: {message}\n").as_bytes());
}

fn run(cli: &Cli) -> Result<()> {
    let config = Config::load(&cli.config)?;
    let mut templates = BTreeMap::new();
    for (name, function) in &config.functions {
        let start = || {
            let (spec, bundle) = bundle::describe(&name.0, function.get_ref())?;
            let scratch = function.get_ref().scratch.0;
            let template = (!cli.check).then(|| Template::start(&spec, bundle, scratch));
            anyhow::Ok(template.transpose()?)
        };
        let template = start().with_context(|| config.place_of(function.span().start))?;
        templates.extend(template.map(|template| (name.0.clone(), template)));
    }
    if cli.check {
        return Ok(());
    }
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).context("cannot raise the limit on open files")?;

    let runtime = tokio::runtime::Runtime::new().context("cannot start threads")?;
    let served = runtime.block_on(serve(&config, &templates));
    for template in templates.values() {
        // One that is lost has been reported.
        let _ = template.close();
    }
    runtime.shutdown_background();
    served
}

async fn serve(config: &Config, templates: &BTreeMap<String, Arc<Template>>) -> Result<()> {
    let server = Server::bind(config).await?;
    let bridge = config.network.as_ref().map(|network| {
        let (start, network) = (network.span().start, network.get_ref());
        Bridge::open(&network.bridge, network.first..=network.last)
            .with_context(|| config.place_of(start))
    });
    let bridge = bridge.transpose()?;
    let (mut metrics, mut pools, mut warming) =
        (Metrics::default(), BTreeMap::new(), JoinSet::new());
    for (name, function) in &config.functions {
        let (name, function) = (name.0.clone(), function.get_ref().clone());
        let (template, counters) = (templates[&name].clone(), metrics.add(&name));
        let pool = Pool::new(name.clone(), function, template, bridge.clone(), counters);
        pools.insert(name.clone(), pool.clone());
        warming.spawn(async move {
            let made = warm_up::make_template(&pool).await;
            made.with_context(|| format!("function {name} did not start"))
        });
    }
    while let Some(made) = warming.join_next().await {
        made??;
    }
    server.run(pools, metrics).await
}
