//! Makes a function's template, or takes it from the state.

use std::sync::Arc;

use anyhow::Result;
use runxc_lifecycle::{Bridge, Template, TemplateOptions};
use tokio::time::timeout;

use crate::recipe::Recipe;
use crate::state::{State, Stored};
use crate::support::{Log, blocking};
use crate::warm_up::{Booted, learn_from, probe};

pub async fn prepare(
    recipe: &Recipe,
    state: Option<Arc<State>>,
    bridge: Option<Arc<Bridge>>,
    log: Arc<Log>,
) -> Result<(Arc<Template>, Option<Arc<Stored>>)> {
    let mut options = TemplateOptions::default();
    let sink = log.clone();
    options.log = Some(Arc::new(move |bytes| sink.add(bytes)));
    let (found, copy) = (
        state
            .as_ref()
            .and_then(|it| it.templates.like(&recipe.origin)),
        options.clone(),
    );
    let restore = move || found.and_then(|it| Some((it.restore_or_warn(copy)?, Some(it))));
    let (template, stored) = match blocking(restore).await {
        Some(restored) => restored,
        None => {
            let (origin, image) = (recipe.origin.clone(), recipe.image.clone());
            let template = blocking(move || origin.start(options)).await?;
            let mut booted = Booted::start(&template, bridge.clone()).await?;
            booted.wait_until_ready(&recipe.function).await?;
            let (booted, origin) = (booted.settle().await?, recipe.origin.clone());
            let keep = move || {
                // One without a fingerprint would never be found again.
                let Some(state) = state.filter(|_| origin.fingerprint.is_some()) else {
                    return anyhow::Ok(template.keep(booted).map(|()| (template, None))?);
                };
                let stored = state.templates.begin(origin, image)?;
                template.keep_in(booted, &stored.dir)?;
                let kept = template.keep_files_in(&stored.dir).map_err(Into::into);
                if let Err(error) = kept.and_then(|()| state.templates.finish(&stored)) {
                    log.say(format_args!("the next start must boot it again: {error:#}"));
                }
                Ok((template, Some(stored)))
            };
            blocking(keep).await?
        }
    };
    learn_working_set(&template, recipe, bridge).await?;
    Ok((template, stored))
}

/// Two clones answer a request, to show which pages the others will write, and which they will read.
async fn learn_working_set(
    template: &Arc<Template>,
    recipe: &Recipe,
    bridge: Option<Arc<Bridge>>,
) -> Result<()> {
    let function = &recipe.function;
    for is_traced in [false, true] {
        let (spawner, bridge) = (template.clone(), bridge.clone());
        let spawn = move || {
            let mut clone = spawner.prepare()?;
            if is_traced {
                clone = clone.trace_reads()?;
            }
            spawner.wake(clone, bridge.as_ref(), drop)
        };
        let clone = Arc::new(blocking(spawn).await?);
        // What it has used by a failure is still worth knowing.
        let _open = timeout(function.start_timeout.0, probe(&clone, function)).await;
        let lesson = match is_traced {
            false => Template::learn_from,
            true => Template::learn_reads_from,
        };
        learn_from(template.clone(), clone, lesson).await?;
    }
    Ok(())
}
