//! Changes the functions. A new version takes traffic only once it is ready, and a failure changes
//! nothing.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use runxc_image::Progress;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::pool::Pool;
use super::{Entry, Functions, Source, Status, Version, template};
use crate::config::{Config, Function};
use crate::http::{ApiError, ApiResult};
use crate::recipe::{Pull, Purpose, Recipe};
use crate::state::Stored;
use crate::support::{Log, blocking, lock, progress_bar, say};

#[derive(Serialize, Deserialize)]
struct Deployment {
    keys: Value,
    /// Its ID. A tag may have moved by the next start.
    image: Option<String>,
}

/// The right to change one function.
pub struct Turn {
    functions: Arc<Functions>,
    name: String,
    entry: Arc<Entry>,
    _guard: OwnedMutexGuard<()>,
}

impl Functions {
    fn entry(&self, name: &str, status: Status) -> Arc<Entry> {
        let new = || Entry {
            status: watch::Sender::new(status),
            log: Arc::default(),
            turn: Arc::default(),
        };
        let mut entries = lock(&self.entries);
        entries
            .entry(name.into())
            .or_insert_with(|| new().into())
            .clone()
    }

    pub async fn turn(self: &Arc<Self>, name: &str) -> Turn {
        loop {
            let entry = self.entry(name, Status::Absent);
            let guard = entry.turn.clone().lock_owned().await;
            // The turn before may have removed it.
            if (lock(&self.entries).get(name)).is_some_and(|it| Arc::ptr_eq(it, &entry)) {
                return Turn {
                    functions: self.clone(),
                    name: name.into(),
                    entry,
                    _guard: guard,
                };
            }
        }
    }

    pub fn parse(&self, keys: &Value) -> Result<Function> {
        let mut function = Function::deserialize(keys)?;
        function.settle(&self.directory).map(|()| function)
    }

    /// Makes the stored deployments and the file's functions known. The result starts them.
    pub fn start(self: &Arc<Self>, config: &Config) -> Result<impl Future<Output = ()>> {
        let mut all = Vec::new();
        for (records, state) in self.deployments.iter().zip(&self.state) {
            for (name, Deployment { keys, image }) in records.read_all()? {
                let pull = Pull::Never(image.and_then(|id| state.images.find(&id).ok()));
                let function = self
                    .parse(&keys)
                    .with_context(|| format!("deployment {name}"))?;
                all.push((name, function, Source::Deployment, pull, None));
            }
        }
        for (name, function) in &config.functions {
            if !all.iter().any(|deployed| deployed.0 == name.0) {
                let pull = Pull::OrUseStored(Box::new(progress_bar(&name.0)));
                let place = Some(config.place_of(function.span().start));
                all.push((
                    name.0.clone(),
                    function.get_ref().clone(),
                    Source::File,
                    pull,
                    place,
                ));
            }
        }
        let start = |(name, function, source, pull, place): (String, _, _, _, _)| {
            self.entry(&name, Status::Starting);
            async move {
                self.turn(&name)
                    .await
                    .try_version(function, source, pull, place)
                    .await
            }
        };
        let starts = join_all(all.into_iter().map(start));
        Ok(async { drop(starts.await) })
    }

    /// Makes the functions that came from the file those that it has now.
    pub async fn reload(self: &Arc<Self>, config: &Config) {
        let reload = async |name: &str| {
            let turn = self.turn(name).await;
            let function = config.functions.iter().find(|(own, _)| own.0 == name);
            match (turn.entry.status().source(), function) {
                (Some(Source::Deployment), _) => {}
                (_, None) => drop(turn.entry.status.send_replace(Status::Absent)),
                (_, Some((_, function))) => {
                    let place = Some(config.place_of(function.span().start));
                    let (keys, pull) = (function.get_ref().clone(), Box::new(progress_bar(name)));
                    turn.try_version(keys, Source::File, Pull::Always(pull), place)
                        .await;
                }
            }
        };
        let mut names = Vec::from_iter(lock(&self.entries).keys().cloned());
        names.extend(config.functions.keys().map(|name| name.0.clone()));
        names.sort();
        names.dedup();
        join_all(names.iter().map(|name| reload(name))).await;
    }

    /// Starts again each function whose launcher has died.
    pub async fn revive(self: Arc<Self>) {
        for (name, _) in self.statuses() {
            let turn = self.turn(&name).await;
            if let Some(old) =
                (turn.entry.status().version()).filter(|it| it.pool.template.is_lost())
            {
                say(format_args!(
                    "{name}: the process that makes its clones has ended"
                ));
                let pull = Pull::Never(old.image.clone());
                turn.try_version(old.keys.clone(), old.source, pull, None)
                    .await;
            }
        }
    }

    pub async fn collect(&self) {
        let is_due = self.has_started.is_cancelled() && !self.stop.is_cancelled();
        if let Some(state) = self.state.clone().filter(|_| is_due) {
            blocking(move || state.collect()).await;
        }
    }

    /// Ends a version's VMs once it has no more requests, or the program stops.
    async fn retire(self: Arc<Self>, pool: Arc<Pool>, unused: CancellationToken, kept: impl Send) {
        let drained = async {
            unused.cancelled().await;
            pool.drain().await;
        };
        self.stop.run_until_cancelled(drained).await;
        // One that is lost has been reported.
        let _ = blocking(move || pool.close()).await;
        drop(kept);
        self.collect().await;
    }
}

impl Turn {
    pub fn log(&self) -> &Log {
        &self.entry.log
    }

    /// `keys` is what `function` was parsed from.
    pub async fn deploy(
        &self,
        function: Function,
        keys: Value,
        on_progress: impl Fn(Progress) + Send + 'static,
    ) -> Result<()> {
        let deploy = async {
            let pull = Pull::Always(Box::new(on_progress));
            let recipe = self.recipe(&function, pull).await?;
            let image = recipe.image.as_ref().map(|image| image.id());
            let version = self.build(function, Source::Deployment, recipe).await?;
            let (records, name) = (self.functions.deployments.clone(), self.name.clone());
            let records = records.context("there is no state")?;
            blocking(move || records.write(&name, &Deployment { keys, image })).await?;
            self.entry.status.send_replace(Status::Ready(version));
            say(format_args!("{}: a new version is deployed", self.name));
            Ok(())
        };
        let result = deploy.await;
        self.functions.collect().await;
        result
    }

    pub async fn remove(&self) -> ApiResult<()> {
        let (records, name) = (self.functions.deployments.clone(), self.name.clone());
        match self.entry.status().source() {
            None => Err(ApiError::not_found(format_args!(
                "there is no function {name}"
            ))),
            Some(Source::File) => Err(ApiError::conflict(format_args!(
                "function {name} is in the file; take it out there, and send SIGHUP"
            ))),
            Some(Source::Deployment) => {
                blocking(move || records.iter().try_for_each(|it| it.remove(&name))).await?;
                self.entry.status.send_replace(Status::Absent);
                self.functions.collect().await;
                Ok(())
            }
        }
    }

    /// A failure is reported, and leaves the version that was serving, if there is one.
    async fn try_version(&self, keys: Function, source: Source, pull: Pull, place: Option<String>) {
        let image = match &pull {
            Pull::Never(image) => image.clone(),
            _ => None,
        };
        let build = async {
            let recipe = self.recipe(&keys, pull).await;
            let recipe = recipe.with_context(|| place.unwrap_or("its keys".into()))?;
            self.build(keys, source, recipe).await
        };
        let status = match build.await {
            Ok(version) => Status::Ready(version),
            Err(error) => {
                let (name, cause) = (&self.name, format!("{error:#}"));
                self.log()
                    .say(format_args!("function {name} did not start: {cause}"));
                let old = self.entry.status().version().map(Status::Ready);
                old.unwrap_or(Status::Broken {
                    cause,
                    source,
                    _image: image,
                })
            }
        };
        self.entry.status.send_replace(status);
    }

    async fn recipe(&self, keys: &Function, pull: Pull) -> Result<Recipe> {
        let (name, keys, state) = (
            self.name.clone(),
            keys.clone(),
            self.functions.state.clone(),
        );
        let has_network = self.functions.bridge.is_some();
        let purpose = Purpose::Function { has_network };
        blocking(move || Recipe::new(&name, keys, purpose, pull, state.as_deref())).await
    }

    /// If nothing has changed, that is the version which is serving.
    async fn build(&self, keys: Function, source: Source, recipe: Recipe) -> Result<Arc<Version>> {
        let fingerprint = recipe.origin.fingerprint.clone();
        let is_same = |old: &Arc<Version>| {
            (&old.keys, old.source, &old.fingerprint) == (&keys, source, &fingerprint)
                && fingerprint.is_some()
                && !old.pool.template.is_lost()
        };
        if let Some(old) = self.entry.status().version().filter(is_same) {
            return Ok(old);
        }
        let (all, log) = (&self.functions, self.entry.log.clone());
        let prepared =
            template::prepare(&recipe, all.state.clone(), all.bridge.clone(), log.clone());
        let (template, stored): (_, Option<Arc<Stored>>) = prepared.await?;
        let (name, counters) = (self.name.clone(), lock(&all.metrics).add(&self.name));
        let pool = Pool::new(
            name,
            recipe.function,
            template,
            all.bridge.clone(),
            counters,
            log,
        );
        let (unused, kept) = (CancellationToken::new(), (stored, recipe.image.clone()));
        all.versions
            .spawn(all.clone().retire(pool.clone(), unused.clone(), kept));
        Ok(Arc::new(Version {
            image: recipe.image,
            since: SystemTime::now(),
            _in_use: unused.drop_guard(),
            pool,
            keys,
            source,
            fingerprint,
        }))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if matches!(self.entry.status(), Status::Absent) {
            lock(&self.functions.entries).remove(&self.name);
        }
    }
}
