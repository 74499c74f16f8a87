//! The admin API's routes.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use hyper::header::{ACCEPT, CONTENT_TYPE};
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;

use super::{STEPS, Step};
use crate::config::{Function, Name};
use crate::functions::{Functions, Summary};
use crate::http::{ApiError, ApiResult, Key, parse_json};
use crate::support::uninterrupted;

const DESCRIPTION: &str = include_str!("../../../../docs/openapi.json");
/// A client that reads slowly misses steps, and does not hold the deployment up.
const BACKLOG: usize = 256;

type All = State<Arc<Functions>>;

pub fn router(functions: Arc<Functions>, key: Key) -> Router {
    let routes = Router::new()
        .route("/functions", get(async |all: All| Json(all.list())))
        .route("/functions/{name}", put(deploy).delete(remove))
        .route("/functions/{name}/logs", get(logs))
        .route(
            "/openapi.json",
            get(async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION)),
        )
        .fallback(async || ApiError::not_found("there is no such route"));
    key.guard(routes.with_state(functions))
}

async fn deploy(
    State(all): All,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> ApiResult<Response> {
    let (Name(name), keys) = (
        name.try_into().map_err(ApiError::invalid)?,
        parse_json(&body)?,
    );
    let function = all.parse(&keys).map_err(ApiError::invalid)?;
    let (steps, mut taken) = mpsc::channel(BACKLOG);
    let deployment = carry_out(all, name, (function, keys), steps.clone());
    if headers.get(ACCEPT).is_none_or(|kind| kind != STEPS) {
        let failed = |error| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, error);
        return Ok(Json(uninterrupted(deployment).await.map_err(failed)?).into_response());
    }
    tokio::spawn(async move {
        let failed = |error| Step::Failed(format!("{error:#}"));
        // The client may have gone.
        let _ = steps
            .send(deployment.await.map_or_else(failed, Step::Deployed))
            .await;
    });
    let lines = stream::poll_fn(move |context| taken.poll_recv(context));
    let lines = lines.map(|step| serde_json::to_string(&step).map(|line| line + "\n"));
    Ok(([(CONTENT_TYPE, STEPS)], Body::from_stream(lines)).into_response())
}

async fn carry_out(
    all: Arc<Functions>,
    name: String,
    (function, keys): (Function, Value),
    steps: mpsc::Sender<Step>,
) -> anyhow::Result<Summary> {
    let (turn, progress) = (all.turn(&name).await, steps.clone());
    let (_, mut output) = turn.log().follow();
    let pass_on =
        |bytes: Bytes| drop(steps.try_send(Step::Output(String::from_utf8_lossy(&bytes).into())));
    let on_progress = move |now| drop(progress.try_send(Step::Pulling(now)));
    let mut deployment = pin!(turn.deploy(function, keys, on_progress));
    let result = loop {
        tokio::select! {
            result = &mut deployment => break result,
            bytes = output.recv() => bytes.into_iter().for_each(pass_on),
        }
    };
    (0..output.len())
        .flat_map(|_| output.try_recv())
        .for_each(pass_on);
    result.with_context(|| format!("function {name} did not start"))?;
    let summary = all.list().into_iter().find(|it| it.name == name);
    summary.context("it has been removed")
}

async fn remove(State(all): All, Path(name): Path<String>) -> ApiResult<StatusCode> {
    all.log(&name).ok_or_else(|| unknown(&name))?;
    uninterrupted(async move { all.turn(&name).await.remove().await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn unknown(name: &str) -> ApiError {
    ApiError::not_found(format_args!("there is no function {name:?}"))
}

#[derive(Deserialize)]
struct LogOptions {
    #[serde(default)]
    follow: bool,
}

async fn logs(all: All, Path(name): Path<String>, options: Query<LogOptions>) -> ApiResult<Body> {
    let (recent, new) = all.log(&name).ok_or_else(|| unknown(&name))?.follow();
    let new = stream::unfold(options.follow.then_some(new), async |mut new| {
        match new.as_mut()?.recv().await {
            Ok(bytes) => Some((bytes, new)),
            Err(RecvError::Lagged(_)) => {
                Some(("\nrunxc-fn: some output is left out\n".into(), new))
            }
            Err(RecvError::Closed) => None,
        }
    });
    Ok(Body::from_stream(
        stream::iter([recent]).chain(new).map(Ok::<_, Infallible>),
    ))
}
