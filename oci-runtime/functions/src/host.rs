//! The serving program, from its start through reloads to its end.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::config::{Address, Config};
use crate::functions::{Functions, LOST, Routes};
use crate::http::{Key, Listener, Servers};
use crate::sandboxes::{self, Sandboxes};
use crate::state::State;
use crate::support::say;
use crate::{admin, bundle};

/// For the last answers to leave, after the longest time limit.
const DRAIN_MARGIN: Duration = Duration::from_secs(1);

struct Host {
    functions: Arc<Functions>,
    sandboxes: Option<Arc<Sandboxes>>,
    traffic: Servers,
    /// Their streams have no time limit, so the end does not wait for them.
    apis: Servers,
    has_started: CancellationToken,
    /// What is said once everything has started.
    addresses: Vec<String>,
}

/// It pulls no image.
pub fn check(config: &Config) -> Result<()> {
    let functions = config.functions.iter();
    let functions = functions.map(|(name, it)| (name, it.span(), it.get_ref().clone()));
    let templates = config.sandboxes.iter().flat_map(|it| &it.templates);
    let templates = templates.map(|(name, it)| (name, it.span(), it.get_ref().as_function()));
    functions
        .chain(templates)
        .try_for_each(|(name, span, keys)| {
            let described = bundle::describe(&name.0, &keys, None).map(drop);
            described.with_context(|| config.place_of(span.start))
        })
}

pub async fn serve(config: Config, path: &Path) -> Result<()> {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).context("cannot raise the limit on open files")?;
    let mut stop = Stop([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ]);
    let mut hang_up = signal(SignalKind::hangup())?;

    let host = Host::bind(&config).await?;
    let run = async {
        host.start(&config).await?;
        loop {
            tokio::select! {
                _ = hang_up.recv() => host.reload(&config, path).await,
                () = LOST.notified() => drop(tokio::spawn(host.functions.clone().revive())),
            }
        }
    };
    let result = tokio::select! {
        result = run => result,
        () = stop.next() => Ok(()),
    };
    if result.is_ok() {
        say("draining");
    }
    tokio::select! {
        () = host.drain() => {}
        () = stop.next() => {}
    }
    host.functions.close().await;
    if let Some(sandboxes) = &host.sandboxes {
        sandboxes.close().await;
    }
    result
}

struct Stop([Signal; 2]);

impl Stop {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

impl Host {
    async fn bind(config: &Config) -> Result<Self> {
        let apis = config.admin_api().into_iter().chain(config.sandbox_api());
        let keys = apis.map(|api| api.api_key_file).collect();
        let state = config
            .state()
            .map(|dir| State::open(&dir, config.max_image(), keys));
        let (state, has_started) = (state.transpose()?.map(Arc::new), CancellationToken::new());
        let mut host = Self {
            functions: Functions::new(config, state.clone(), has_started.clone())?,
            sandboxes: None,
            traffic: Servers::default(),
            apis: Servers::default(),
            addresses: Vec::new(),
            has_started,
        };
        if let Some(((api, keys), state)) = config
            .sandbox_api()
            .zip(config.sandboxes.as_ref())
            .zip(state)
        {
            let key = Key::read_or_make(&api.api_key_file)?;
            let listener = Listener::bind(&api.listen, api.tls.as_ref()).await?;
            let all = Sandboxes::open(config, keys.limits(), state, host.has_started.clone())?;
            (host.addresses).push(format!("sandboxes: listening on {}", listener.address));
            host.apis
                .serve_router(listener, sandboxes::router(all.clone(), key));
            host.sandboxes = Some(all);
        }
        if let Some((api, socket)) = config.admin_api().zip(config.admin_socket()) {
            let router = admin::router(
                host.functions.clone(),
                Key::read_or_make(&api.api_key_file)?,
            );
            if api.listen != socket {
                let listener = Listener::bind(&api.listen, api.tls.as_ref()).await?;
                (host.addresses).push(format!("admin: listening on {}", listener.address));
                host.apis.serve_router(listener, router.clone());
            }
            host.apis
                .serve_router(Listener::bind(&socket, None).await?, router);
        }
        if let Some(address) = config.metrics_listen {
            let (functions, metrics) = (false, true);
            host.serve(
                Listener::bind(&Address::Tcp(address), None).await?,
                Routes { functions, metrics },
            );
        }
        if let Some(address) = config.listen() {
            let listener = Listener::bind(&Address::Tcp(address), config.tls.as_ref()).await?;
            host.addresses
                .push(format!("listening on {}", listener.address));
            let (functions, metrics) = (true, config.metrics_listen.is_none());
            host.serve(listener, Routes { functions, metrics });
        }
        Ok(host)
    }

    fn serve(&self, listener: Listener, routes: Routes) {
        let functions = self.functions.clone();
        self.traffic.serve(listener, move |request, client| {
            let functions = functions.clone();
            async move { routes.answer(&functions, request, client).await }
        });
    }

    async fn start(&self, config: &Config) -> Result<()> {
        tokio::join!(self.functions.start(config)?, self.load_templates(config));
        let has_sandboxes = self.sandboxes.as_ref().is_some_and(|it| it.is_serving());
        let is_of_use = has_sandboxes || self.functions.is_serving() || config.awaits_deployments();
        ensure!(is_of_use, "there is nothing to serve");
        self.has_started.cancel();
        self.collect().await;
        self.addresses.iter().for_each(say);
        Ok(())
    }

    async fn load_templates(&self, config: &Config) {
        if let Some(sandboxes) = &self.sandboxes {
            sandboxes.templates.load(config).await;
        }
    }

    async fn collect(&self) {
        if let Some(sandboxes) = &self.sandboxes {
            sandboxes.collect().await;
        }
        self.functions.collect().await;
    }

    async fn reload(&self, first: &Config, path: &Path) {
        let config = Config::load(path).and_then(|config| {
            let advice = "only functions and templates can change without a restart";
            ensure!(config.has_same_settings(first), advice);
            Ok(config)
        });
        match config {
            Ok(config) => {
                tokio::join!(self.functions.reload(&config), self.load_templates(&config));
                self.collect().await;
                say("reloaded");
            }
            Err(error) => say(format_args!("not reloaded: {error:#}")),
        }
    }

    async fn drain(&self) {
        let traffic = timeout(
            self.functions.longest_timeout() + DRAIN_MARGIN,
            self.traffic.drain(),
        );
        let apis = timeout(DRAIN_MARGIN, self.apis.drain());
        let sandboxes = async {
            // What is still open then ends with its VM.
            let _ = apis.await;
            if let Some(sandboxes) = &self.sandboxes {
                sandboxes.put_all_to_sleep().await;
            }
        };
        let _ = tokio::join!(traffic, sandboxes);
    }
}
