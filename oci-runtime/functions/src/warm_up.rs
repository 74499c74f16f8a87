//! Boots a template's VM, and waits until its server is ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::header::HOST;
use runxc_lifecycle::{Bridge, Sandbox, Template};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::config::Function;
use crate::http::upstream::{self, Connection, RequestBody};
use crate::support::blocking;

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// What the guest kernel has put off would otherwise be done again by every clone.
const REST: Duration = Duration::from_millis(300);

pub struct Booted {
    pub instance: Arc<Sandbox>,
    ended: oneshot::Receiver<String>,
}

impl Booted {
    pub async fn start(template: &Arc<Template>, bridge: Option<Arc<Bridge>>) -> Result<Self> {
        let ((tell, ended), template) = (oneshot::channel(), template.clone());
        let boot = move || template.boot(bridge.as_ref(), |reason| drop(tell.send(reason)));
        let instance = Arc::new(blocking(boot).await?);
        Ok(Self { instance, ended })
    }

    pub async fn wait_until_ready(&mut self, function: &Function) -> Result<()> {
        let (limit, mut last_error) = (function.start_timeout.0, anyhow!("it does not answer"));
        let warm = timeout(limit, warm_up(&self.instance, function, &mut last_error));
        let in_time = tokio::select! {
            result = warm => result.is_ok(),
            Ok(reason) = &mut self.ended => bail!(reason),
        };
        let limit = humantime::format_duration(limit);
        let late = || last_error.context(format!("it was not ready within {limit}"));
        in_time.then_some(()).ok_or_else(late)
    }

    /// Returns the VM as it should be saved.
    pub async fn settle(self) -> Result<Sandbox> {
        sleep(REST).await;
        Arc::into_inner(self.instance).context("the template is still in use")
    }
}

/// Ends a template's only clone after some work, to learn which pages the others will use.
pub async fn learn_from(
    template: Arc<Template>,
    clone: Arc<Sandbox>,
    lesson: fn(&Template, Sandbox) -> runxc_lifecycle::Result<()>,
) -> Result<()> {
    let clone = Arc::into_inner(clone).context("the first clone is still in use")?;
    Ok(blocking(move || lesson(&template, clone)).await?)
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

/// Returns the connection, which is still open, as it is after a real request.
pub async fn probe(instance: &Arc<Sandbox>, function: &Function) -> Result<Connection> {
    let mut connection = upstream::connect(instance, function.port()).await?;
    let Some(route) = &function.ready else {
        return Ok(connection);
    };
    let request = Request::get(route.0.as_str()).header(HOST, "localhost");
    let request = request.body(RequestBody::default())?;
    let mut response = connection.send_request(request).await?;
    let status = response.status();
    ensure!(status.is_success(), "GET {} answers {status}", route.0);
    while response.frame().await.transpose()?.is_some() {}
    Ok(connection)
}
