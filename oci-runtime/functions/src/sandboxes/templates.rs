//! The templates that the file offers, and the bases that are still in use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use hyper::StatusCode;
use runxc_lifecycle::{Budget, TemplateOptions};
use tokio::sync::watch;

use super::base::Base;
use crate::config::{Config, Egress, Template};
use crate::http::{ApiError, ApiResult};
use crate::recipe::{Pull, Purpose, Recipe};
use crate::state::{State, Stored};
use crate::support::{blocking, lock, progress_bar, say};

pub struct Templates {
    state: Arc<State>,
    options: TemplateOptions,
    /// As the file has them now. Sandboxes that run already follow it too.
    pub keys: watch::Sender<BTreeMap<String, Arc<Template>>>,
    /// One that is missing has not started yet.
    offers: watch::Sender<BTreeMap<String, Result<Offer, String>>>,
    bases: Mutex<Vec<Arc<Base>>>,
}

/// With the keys that it was made from.
pub type Offer = (Arc<Base>, Arc<Template>);

fn keys_in(config: &Config) -> BTreeMap<String, Arc<Template>> {
    let all = config.sandboxes.iter().flat_map(|it| &it.templates);
    all.map(|(name, keys)| (name.0.clone(), keys.get_ref().clone().into()))
        .collect()
}

impl Templates {
    pub fn new(config: &Config, state: Arc<State>, budget: Budget) -> Self {
        let mut options = TemplateOptions::default();
        (options.budget, options.is_for_agent) = (Some(budget), true);
        Self {
            keys: watch::Sender::new(keys_in(config)),
            offers: watch::Sender::default(),
            bases: Mutex::default(),
            state,
            options,
        }
    }

    /// A template that has left the file gives its sandboxes no egress.
    pub fn keys_of(&self, name: &str) -> Arc<Template> {
        self.keys.borrow().get(name).cloned().unwrap_or_else(|| {
            let mut keys = Template::default();
            keys.egress = Some(Egress::Off);
            keys.into()
        })
    }

    /// It waits for one that is starting.
    pub async fn offer(&self, name: &str) -> ApiResult<Offer> {
        let is_known = || self.keys.borrow().contains_key(name);
        let mut offers = self.offers.subscribe();
        let settled = offers
            .wait_for(|all| all.contains_key(name) || !is_known())
            .await;
        let Some(offer) = settled.ok().and_then(|all| all.get(name).cloned()) else {
            let known = Vec::from_iter(self.keys.borrow().keys().cloned()).join(", ");
            return Err(ApiError::not_found(format_args!(
                "there is no template {name:?}; this host has: {known}"
            )));
        };
        offer.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause))
    }

    pub fn has_any(&self) -> bool {
        self.offers.borrow().values().any(Result::is_ok)
    }

    pub fn base(&self, id: &str) -> Option<Arc<Base>> {
        self.state
            .templates
            .find(|stored| stored.id == id)
            .map(|stored| self.base_of(stored))
    }

    fn base_of(&self, stored: Arc<Stored>) -> Arc<Base> {
        let mut bases = lock(&self.bases);
        let known = bases
            .iter()
            .find(|base| base.stored.id == stored.id)
            .cloned();
        known.unwrap_or_else(|| {
            bases
                .push_mut(Base::of(stored, self.options.clone()).into())
                .clone()
        })
    }

    /// A template that fails stays as it was.
    pub async fn load(&self, config: &Config) {
        self.keys.send_replace(keys_in(config));
        (self.offers)
            .send_modify(|all| all.retain(|name, _| self.keys.borrow().contains_key(name)));
        let all = config.sandboxes.iter().flat_map(|it| &it.templates);
        join_all(all.map(async |(name, keys)| {
            let (name, place) = (&name.0, config.place_of(keys.span().start));
            let offer = self.prepare(name, self.keys_of(name), place).await;
            let offer = offer.map_err(|error| format!("template {name} did not start: {error:#}"));
            offer.as_ref().err().into_iter().for_each(say);
            self.offers.send_modify(|all| {
                if offer.is_ok() || !matches!(all.get(name), Some(Ok(_))) {
                    all.insert(name.clone(), offer);
                }
            });
        }))
        .await;
    }

    async fn prepare(&self, name: &str, keys: Arc<Template>, place: String) -> Result<Offer> {
        let (own, function, state) = (name.to_owned(), keys.as_function(), self.state.clone());
        let pull = Pull::OrUseStored(Box::new(progress_bar(name)));
        let recipe = move || Recipe::new(&own, function, Purpose::Sandbox, pull, Some(&state));
        let recipe = blocking(recipe).await.context(place)?;
        let found = self
            .state
            .templates
            .like(&recipe.origin)
            .map(|stored| self.base_of(stored));
        let is_offered = |base: &Arc<Base>| {
            self.offers
                .borrow()
                .values()
                .flatten()
                .any(|it| Arc::ptr_eq(&it.0, base))
        };
        if let Some(base) = found.clone().filter(is_offered) {
            return Ok((base, keys));
        }
        let base = match blocking(move || found.filter(|base| base.restore())).await {
            Some(base) => base,
            None => {
                let base = Base::make(&recipe, self.state.clone(), self.options.clone()).await?;
                lock(&self.bases).push_mut(base.into()).clone()
            }
        };
        base.learn_working_set(&recipe.function).await?;
        Ok((base, keys))
    }

    /// It blocks.
    pub fn collect(&self) {
        let is_unused = |base: &mut Arc<Base>| Arc::strong_count(base) == 1;
        let unused = Vec::from_iter(lock(&self.bases).extract_if(.., is_unused));
        if !unused.is_empty() {
            unused.into_iter().for_each(|base| base.close());
            self.state.collect();
        }
    }

    /// It blocks.
    pub fn close(&self) {
        lock(&self.bases).iter().for_each(|base| base.close());
    }
}
