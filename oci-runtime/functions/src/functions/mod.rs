//! The functions that are being served, each in its current version.

mod deploy;
mod exchange;
mod metrics;
mod pool;
mod refusal;
mod routes;
mod template;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use runxc_image::Image;
use runxc_lifecycle::Bridge;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::metrics::Metrics;
pub use self::pool::LOST;
use self::pool::Pool;
use self::refusal::Refusal;
pub use self::routes::Routes;
use crate::config::{Config, Function};
use crate::state::{Records, State};
use crate::support::{Log, lock};

pub struct Functions {
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    metrics: Mutex<Metrics>,
    bridge: Option<Arc<Bridge>>,
    state: Option<Arc<State>>,
    deployments: Option<Arc<Records>>,
    /// From which a deployment's relative paths start.
    directory: PathBuf,
    /// Until then, what is unused may yet be needed.
    has_started: CancellationToken,
    /// A task for each version, which ends its VMs.
    versions: TaskTracker,
    stop: CancellationToken,
}

struct Entry {
    status: watch::Sender<Status>,
    log: Arc<Log>,
    /// Held while it is being changed.
    turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
enum Status {
    /// Its first deployment is under way.
    Absent,
    /// With the program. Its requests wait.
    Starting,
    Ready(Arc<Version>),
    Broken {
        cause: String,
        source: Source,
        _image: Option<Arc<Image>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    File,
    Deployment,
}

/// Each request holds one. Its VMs end with the last reference.
pub struct Version {
    pool: Arc<Pool>,
    /// As they were given.
    keys: Function,
    source: Source,
    image: Option<Arc<Image>>,
    fingerprint: Option<String>,
    since: SystemTime,
    _in_use: DropGuard,
}

/// A function as the admin API lists it.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub status: String,
    pub source: Option<Source>,
    pub image: Option<String>,
    pub image_id: Option<String>,
    pub since: Option<String>,
    pub instances: i64,
    pub error: Option<String>,
}

impl Functions {
    pub fn new(
        config: &Config,
        state: Option<Arc<State>>,
        has_started: CancellationToken,
    ) -> Result<Arc<Self>> {
        let bridge = config.network.as_ref().map(|network| {
            let (start, network) = (network.span().start, network.get_ref());
            Bridge::open(&network.bridge, network.first..=network.last)
                .with_context(|| config.place_of(start))
        });
        let deployments = state
            .as_ref()
            .map(|it| Records::open(it.dir.join("functions")));
        Ok(Arc::new(Self {
            entries: Mutex::default(),
            metrics: Mutex::default(),
            bridge: bridge.transpose()?,
            deployments: deployments.transpose()?.map(Arc::new),
            directory: config.directory(),
            versions: TaskTracker::new(),
            stop: CancellationToken::new(),
            has_started,
            state,
        }))
    }

    async fn current(&self, name: &str) -> Result<Arc<Version>, Refusal> {
        let status = lock(&self.entries)
            .get(name)
            .map(|it| it.status.subscribe());
        let mut status = status.ok_or(Refusal::NoSuchFunction)?;
        let settled = status.wait_for(|status| !matches!(status, Status::Starting));
        match settled.await.as_deref() {
            Ok(Status::Ready(version)) => Ok(version.clone()),
            Ok(Status::Broken { cause, .. }) => Err(Refusal::NotStarted(cause.clone())),
            _ => Err(Refusal::NoSuchFunction),
        }
    }

    fn statuses(&self) -> Vec<(String, Status)> {
        let entries = lock(&self.entries);
        let status = |(name, entry): (&String, &Arc<Entry>)| (name.clone(), entry.status());
        entries.iter().map(status).collect()
    }

    fn ready(&self) -> impl Iterator<Item = Arc<Version>> {
        (self.statuses().into_iter()).filter_map(|(_, status)| status.version())
    }

    pub fn is_serving(&self) -> bool {
        self.ready().next().is_some()
    }

    /// The longest that a request may take.
    pub fn longest_timeout(&self) -> Duration {
        let limits = self.ready().map(|version| version.keys.timeout.0);
        limits.max().unwrap_or_default()
    }

    pub fn list(&self) -> Vec<Summary> {
        let summarise = |(name, status): (String, Status)| {
            let (word, error) = match &status {
                Status::Absent | Status::Starting => ("starting", None),
                Status::Ready(_) => ("ready", None),
                Status::Broken { cause, .. } => ("broken", Some(cause.clone())),
            };
            let version = status.version();
            let version = version.as_deref();
            Summary {
                name,
                status: word.into(),
                source: status.source(),
                image: version.and_then(|it| Some(it.keys.image.as_ref()?.to_string())),
                image_id: version.and_then(|it| Some(it.image.as_ref()?.id())),
                since: version.map(|it| humantime::format_rfc3339_seconds(it.since).to_string()),
                instances: version.map_or(0, |it| it.pool.counters.instances.get()),
                error,
            }
        };
        self.statuses().into_iter().map(summarise).collect()
    }

    pub fn log(&self, name: &str) -> Option<Arc<Log>> {
        lock(&self.entries).get(name).map(|entry| entry.log.clone())
    }

    /// Ends every VM.
    pub async fn close(&self) {
        self.stop.cancel();
        self.versions.close();
        self.versions.wait().await;
    }
}

impl Entry {
    fn status(&self) -> Status {
        self.status.borrow().clone()
    }
}

impl Status {
    fn version(&self) -> Option<Arc<Version>> {
        match self {
            Self::Ready(version) => Some(version.clone()),
            _ => None,
        }
    }

    fn source(&self) -> Option<Source> {
        match self {
            Self::Ready(version) => Some(version.source),
            Self::Broken { source, .. } => Some(*source),
            Self::Absent | Self::Starting => None,
        }
    }
}
