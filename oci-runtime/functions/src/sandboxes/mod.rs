//! Sandboxes: VMs in which a client runs what it likes. docs/sandboxes.md is their manual.

mod agent;
mod api;
mod base;
mod egress;
mod layers;
mod record;
mod sandbox;
mod supervisor;
mod templates;
mod vm;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use runxc_lifecycle::Budget;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::api::router;
use self::base::Base;
use self::egress::Learned;
use self::layers::{Layers, Stack};
use self::record::{Record, Saved};
use self::sandbox::{Rest, Sandbox};
use self::templates::Templates;
use crate::config::{Config, Limits};
use crate::http::{ApiError, ApiResult};
use crate::state::{Records, State};
use crate::support::{blocking, lock, random_name, say};

/// How many are saved at once when the program ends.
const SAVERS: usize = 8;

pub struct Sandboxes {
    pub templates: Templates,
    limits: Limits,
    budget: Budget,
    layers: Layers,
    records: Records,
    all: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    /// One for each VM.
    slots: Arc<Semaphore>,
    has_started: CancellationToken,
}

impl Sandboxes {
    pub fn open(
        config: &Config,
        limits: Limits,
        state: Arc<State>,
        has_started: CancellationToken,
    ) -> Result<Arc<Self>> {
        let budget = Budget::new(limits.memory, limits.cpus);
        let all = Arc::new(Self {
            layers: Layers::open(state.dir.join("layers"), limits.disk)?,
            records: Records::open(state.dir.join("sandboxes"))?,
            templates: Templates::new(config, state, budget.clone()),
            all: Mutex::default(),
            slots: Arc::new(Semaphore::new(limits.running)),
            limits,
            budget,
            has_started,
        });
        let mut found = Vec::new();
        for (
            id,
            Saved {
                record,
                layers,
                learned,
            },
        ) in all.records.read_all()?
        {
            let lack = || {
                format!(
                    "the template of sandbox {id} is missing; restore it, or remove sandboxes/{id}.json from the state"
                )
            };
            let base = all.templates.base(&record.base).with_context(lack)?;
            let stack = Stack::from_iter(layers.iter().map(|name| all.layers.find(name)));
            found.push(Sandbox::new(&all, id, base, record, learned, stack, true));
        }
        // Only now may any of them be removed, and what is unused be collected.
        found
            .into_iter()
            .for_each(|sandbox| all.add(&mut lock(&all.all), sandbox));
        Ok(all)
    }

    fn add(&self, all: &mut BTreeMap<String, Arc<Sandbox>>, sandbox: Arc<Sandbox>) {
        tokio::spawn(supervisor::run(sandbox.clone()));
        all.insert(sandbox.id.clone(), sandbox);
    }

    pub fn is_serving(&self) -> bool {
        self.templates.has_any() || !lock(&self.all).is_empty()
    }

    fn find(&self, id: &str) -> ApiResult<Arc<Sandbox>> {
        lock(&self.all)
            .get(id)
            .cloned()
            .ok_or_else(|| sandbox::gone(id))
    }

    fn list(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.all).values().cloned().collect()
    }

    /// Starts a new sandbox or a fork. A request that is repeated gets the first one's.
    async fn create(
        self: &Arc<Self>,
        base: Arc<Base>,
        mut record: Record,
        learned: Learned,
        stack: Stack,
    ) -> ApiResult<Arc<Sandbox>> {
        (record.token, record.traffic_token) = (random_name::<24>()?, random_name::<24>()?);
        let (id, key) = (random_name::<10>()?, record.idempotency_key.clone());
        let sandbox = {
            let mut all = lock(&self.all);
            let is_it = |it: &&Arc<Sandbox>| lock(&it.record).idempotency_key == key;
            match key.as_ref().and_then(|_| all.values().find(is_it)) {
                Some(first) => first.clone(),
                None if all.len() >= self.limits.sandboxes => {
                    return Err(ApiError::too_many(
                        "there are `max_sandboxes` sandboxes already",
                    ));
                }
                None => {
                    let new = Sandbox::new(self, id, base, record, learned, stack, false);
                    self.add(&mut all, new.clone());
                    new
                }
            }
        };
        sandbox.start().await.map(|()| sandbox)
    }

    /// The right to start a VM.
    fn admit(&self) -> ApiResult<OwnedSemaphorePermit> {
        let slot =
            self.slots
                .clone()
                .try_acquire_owned()
                .map_err(|_| match self.slots.is_closed() {
                    true => ApiError::new(
                        hyper::StatusCode::SERVICE_UNAVAILABLE,
                        "the host is stopping",
                    ),
                    false => ApiError::too_many("`max_running` sandboxes are running already"),
                })?;
        // The rest is for those that run to grow into.
        let has_room = self.budget.memory_in_use() < self.limits.memory / 10 * 9;
        let full = || ApiError::too_many("the running sandboxes have nearly filled `max_memory`");
        has_room.then_some(slot).ok_or_else(full)
    }

    pub async fn collect(self: &Arc<Self>) {
        let all = self.clone();
        blocking(move || {
            all.layers.collect();
            if all.has_started.is_cancelled() && !all.slots.is_closed() {
                all.templates.collect();
            }
        })
        .await;
    }

    pub async fn put_all_to_sleep(&self) {
        self.slots.close();
        let save = async |sandbox: Arc<Sandbox>| {
            if let Err(error) = sandbox.stop(Rest::Exit).await {
                say(format_args!("sandbox {} is not saved: {error}", sandbox.id));
            }
        };
        stream::iter(self.list())
            .for_each_concurrent(SAVERS, save)
            .await;
    }

    /// Ends every VM.
    pub async fn close(self: &Arc<Self>) {
        self.slots.close();
        let all = self.clone();
        blocking(move || all.templates.close()).await;
    }
}
