//! The routes that need the API key.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use hyper::{HeaderMap, Method, StatusCode, Uri};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::listing::{self, describe};
use super::requests::{Change, Create, Network, seconds, timeout};
use crate::http::{ApiError, ApiResult, parse_json};
use crate::sandboxes::Sandboxes;
use crate::sandboxes::egress::Learned;
use crate::sandboxes::record::Record;
use crate::sandboxes::sandbox::{Rest, Sandbox};
use crate::support::{lock, uninterrupted};

/// It bounds what a sandbox's record holds.
const MAX_BODY: usize = 128 << 10;
const MAX_FORKS: u32 = 100;
/// How many of one request's forks start at once.
const STARTERS: usize = 4;

/// The sandbox that the path names.
struct Named(Arc<Sandbox>);

impl FromRequestParts<Arc<Sandboxes>> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, all: &Arc<Sandboxes>) -> ApiResult<Self> {
        let id = Path::<String>::from_request_parts(parts, all).await;
        all.find(&id.map_err(ApiError::invalid)?).map(Self)
    }
}

struct Parsed<T>(T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Parsed<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let body = Bytes::from_request(request, state).await;
        parse_json(&body.map_err(|error| ApiError::new(error.status(), error.body_text()))?)
            .map(Self)
    }
}

pub fn router(all: Arc<Sandboxes>) -> Router {
    let routes = Router::new()
        .route("/sandboxes", get(listing::list).post(create))
        .route(
            "/sandboxes/{id}",
            get(async |Named(it)| Json(describe(&it))).delete(kill),
        )
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/refreshes", post(refresh))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(connect))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/paused-retention", put(set_retention));
    let unsupported = async |method: Method, uri: Uri| {
        ApiError::unsupported(format_args!("{method} {}", uri.path()))
    };
    let routes = routes.clone().nest("/v2", routes).fallback(unsupported);
    let routes = routes.method_not_allowed_fallback(unsupported);
    routes
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(all)
}

fn done((): ()) -> StatusCode {
    StatusCode::NO_CONTENT
}

async fn create(
    State(all): State<Arc<Sandboxes>>,
    headers: HeaderMap,
    Parsed(request): Parsed<Create>,
) -> ApiResult<Response> {
    let name = request.template.clone().unwrap_or("base".into());
    let (base, keys) = all.templates.offer(&name).await?;
    let mut record = request.into_record((&name, &base.stored.id, &keys), &all.limits)?;
    record.idempotency_key = super::header(&headers, "idempotency-key").map(Into::into);
    let sandbox = all
        .create(base, record, Learned::default(), Vec::new())
        .await?;
    Ok((StatusCode::CREATED, Json(describe(&sandbox))).into_response())
}

async fn kill(Named(sandbox): Named) -> ApiResult<StatusCode> {
    sandbox.kill().await.map(done)
}

async fn set_timeout(
    Named(sandbox): Named,
    Parsed(request): Parsed<Change>,
) -> ApiResult<StatusCode> {
    let asked = request
        .check()?
        .timeout
        .ok_or_else(|| ApiError::invalid("the request has no `timeout`"))?;
    let end = SystemTime::now() + timeout(Some(asked), &sandbox.host.limits)?;
    sandbox
        .update(move |record| record.end = end)
        .await
        .map(done)
}

async fn refresh(Named(sandbox): Named, Parsed(request): Parsed<Change>) -> ApiResult<StatusCode> {
    let end = SystemTime::now() + timeout(request.check()?.timeout, &sandbox.host.limits)?;
    sandbox
        .update(move |record| record.end = record.end.max(end))
        .await
        .map(done)
}

async fn set_network(
    Named(sandbox): Named,
    Parsed(request): Parsed<Network>,
) -> ApiResult<StatusCode> {
    let rules = request.into_rules()?;
    sandbox
        .update(|record| record.rules = rules)
        .await
        .map(done)
}

async fn set_retention(
    Named(sandbox): Named,
    Parsed(request): Parsed<Change>,
) -> ApiResult<StatusCode> {
    let retention = request.check()?.paused_retention_seconds.map(seconds);
    sandbox
        .update(move |record| record.retention = retention)
        .await
        .map(done)
}

async fn pause(Named(sandbox): Named, Parsed(request): Parsed<Change>) -> ApiResult<StatusCode> {
    request.check()?;
    sandbox.stop(Rest::Pause).await.map(done)
}

async fn connect(Named(sandbox): Named, Parsed(request): Parsed<Change>) -> ApiResult<Response> {
    let status = match sandbox
        .resume(timeout(request.check()?.timeout, &sandbox.host.limits)?)
        .await?
    {
        true => StatusCode::CREATED,
        false => StatusCode::OK,
    };
    Ok((status, Json(describe(&sandbox))).into_response())
}

async fn fork(Named(parent): Named, Parsed(request): Parsed<Change>) -> ApiResult<Response> {
    let (all, request) = (parent.host.clone(), request.check()?);
    let (timeout, count) = (
        timeout(request.timeout, &all.limits)?,
        request.count.unwrap_or(1),
    );
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(ApiError::invalid(format_args!(
            "`count` must be from 1 to {MAX_FORKS}"
        )));
    }
    // The parent need not stop for children that cannot start.
    drop(all.admit()?);
    uninterrupted(async move {
        let (base, stack, pause) = parent.snapshot().await?;
        let started = SystemTime::now();
        let record = Record {
            end: started + timeout,
            idempotency_key: None,
            is_paused: false,
            last_pause: None,
            timeout,
            started,
            ..lock(&parent.record).clone()
        };
        let start = |_| {
            all.create(
                base.clone(),
                record.clone(),
                parent.gate.learned(),
                stack.clone(),
            )
        };
        let describe = |child: ApiResult<Arc<Sandbox>>| match child {
            Ok(child) => json!({"sandbox": describe(&child)}),
            Err(error) => json!({"error": error.json()}),
        };
        let children: Vec<_> = stream::iter(0..count)
            .map(start)
            .buffered(STARTERS)
            .map(describe)
            .collect()
            .await;
        drop(stack);
        all.collect().await;
        let timing = format!("pause;dur={:.3}", pause.as_secs_f64() * 1000.0);
        Ok((
            StatusCode::CREATED,
            [("server-timing", timing)],
            Json(children),
        )
            .into_response())
    })
    .await
}
