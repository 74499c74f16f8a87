//! Boots a function once, and keeps it as it is when it has become ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::header::{CONNECTION, HOST};
use runxc_lifecycle::Sandbox;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::config::Function;
use crate::pool::Pool;
use crate::upstream::{self, RequestBody};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// What the guest kernel has put off would otherwise be done again by every clone.
const REST: Duration = Duration::from_millis(300);

pub async fn make_template(pool: &Arc<Pool>) -> Result<()> {
    let (tell, ended) = oneshot::channel();
    let (template, bridge) = (pool.template.clone(), pool.bridge.clone());
    let boot = move || template.boot(bridge.as_ref(), |reason| drop(tell.send(reason)));
    let instance = Arc::new(spawn_blocking(boot).await??);

    let (function, mut last_error) = (&pool.function, anyhow!("it does not answer"));
    let limit = function.start_timeout.0;
    let warm = timeout(limit, warm_up(&instance, function, &mut last_error));
    let in_time = tokio::select! {
        result = warm => result.is_ok(),
        Ok(reason) = ended => bail!(reason),
    };
    if !in_time {
        let limit = humantime::format_duration(limit);
        return Err(last_error.context(format!("it was not ready within {limit}")));
    }
    sleep(REST).await;
    let instance = Arc::into_inner(instance).context("the template is still in use")?;
    let template = pool.template.clone();
    spawn_blocking(move || template.keep(instance)).await??;
    learn_working_set(pool).await
}

/// One clone answers a request, to show which pages the others will write.
async fn learn_working_set(pool: &Arc<Pool>) -> Result<()> {
    let (template, bridge) = (pool.template.clone(), pool.bridge.clone());
    let clone = Arc::new(spawn_blocking(move || template.spawn(bridge.as_ref(), drop)).await??);
    // What it has written by a failure is still worth knowing.
    let _ = timeout(pool.function.start_timeout.0, probe(&clone, &pool.function)).await;
    let clone = Arc::into_inner(clone).context("the first clone is still in use")?;
    let template = pool.template.clone();
    Ok(spawn_blocking(move || template.learn_from(clone)).await??)
}

async fn warm_up(instance: &Arc<Sandbox>, function: &Function, last_error: &mut anyhow::Error) {
    let start = Instant::now();
    for _ in 0..function.warm_up.get() {
        while let Err(error) = probe(instance, function).await {
            *last_error = error;
            sleep(SHORTEST_PAUSE.max(start.elapsed() / 16)).await;
        }
    }
}

async fn probe(instance: &Arc<Sandbox>, function: &Function) -> Result<()> {
    let mut connection = upstream::connect(instance, function.port.get()).await?;
    let Some(route) = &function.ready else {
        return Ok(());
    };
    let request = Request::get(route.0.as_str())
        .header(HOST, "localhost")
        .header(CONNECTION, "close");
    let request = request.body(RequestBody::default())?;
    let mut response = connection.send_request(request).await?;
    let status = response.status();
    ensure!(status.is_success(), "GET {} answers {status}", route.0);
    while response.frame().await.transpose()?.is_some() {}
    Ok(())
}
