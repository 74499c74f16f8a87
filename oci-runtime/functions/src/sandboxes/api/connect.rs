//! The Connect protocol, with JSON.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{HeaderMap, StatusCode};
use runxc_protocol::agent::Event;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::header;
use crate::http::{ApiError, ApiResult, parse_json};
use crate::sandboxes::agent::Exchange;
use crate::sandboxes::sandbox::{Visit, gone};

const STREAM: &str = "application/connect+json";
const END: u8 = 2;
const MAX_REQUEST: usize = 16 << 20;
/// So that a proxy does not take a quiet stream for a dead one.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub fn is_call(request: &Request) -> bool {
    ["/process.", "/filesystem."]
        .iter()
        .any(|start| request.uri().path().starts_with(start))
}

fn describe(error: &ApiError) -> Value {
    let code = match error.status.as_u16() {
        400 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        409 => "already_exists",
        413 | 429 | 507 => "resource_exhausted",
        415 | 501 => "unimplemented",
        502 | 503 => "unavailable",
        _ => "internal",
    };
    json!({"code": code, "message": error.message})
}

pub fn refusal(error: &ApiError) -> Response {
    (error.status, Json(describe(error))).into_response()
}

pub fn time_limit(headers: &HeaderMap) -> Option<Duration> {
    let millis = header(headers, "connect-timeout-ms")?.parse().ok();
    millis
        .filter(|&millis| millis > 0)
        .map(Duration::from_millis)
}

/// The one message of a request, whether its answer is a stream or not.
pub async fn message<T: DeserializeOwned>(request: Request) -> ApiResult<T> {
    let (head, body) = request.into_parts();
    let kind = header(&head.headers, CONTENT_TYPE.as_str()).unwrap_or_default();
    let is_compressed =
        header(&head.headers, CONTENT_ENCODING.as_str()).is_some_and(|it| it != "identity");
    if !kind.contains("json") || is_compressed {
        let message =
            "runxc-fn speaks the Connect protocol only with JSON, and without compression";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let too_large =
        |_| ApiError::too_large(format_args!("a message has at most {MAX_REQUEST} bytes"));
    let body = to_bytes(body, MAX_REQUEST).await.map_err(too_large)?;
    match body.split_first_chunk::<5>() {
        _ if !kind.starts_with(STREAM) => parse_json(&body),
        Some((&[0, ref len @ ..], rest)) if u32::from_be_bytes(*len) as usize == rest.len() => {
            parse_json(rest)
        }
        _ => Err(ApiError::invalid(
            "the request is not one uncompressed message",
        )),
    }
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [
        &[flags][..],
        &(text.len() as u32).to_be_bytes(),
        text.as_bytes(),
    ]
    .concat()
    .into()
}

/// The stream that answers a call. It ends when the client goes.
pub fn stream(
    visit: Visit,
    events: Exchange,
    keepalive: Value,
    translate: impl FnMut(Event) -> ApiResult<Value> + Send + 'static,
) -> Response {
    let left = visit.sandbox.keys().max_output.0;
    let relay = Relay {
        visit,
        events,
        keepalive,
        translate,
        left,
    };
    let messages = stream::unfold(Some(relay), async |relay| {
        let mut relay = relay?;
        let (bytes, rest) = match relay.next().await {
            Ok(Some(message)) => (envelope(0, &message), Some(relay)),
            Ok(None) => (envelope(END, &json!({})), None),
            Err(error) => (
                envelope(END, &json!({"error": describe(&relay.explain(error))})),
                None,
            ),
        };
        Some((Ok::<_, Infallible>(bytes), rest))
    });
    ([(CONTENT_TYPE, STREAM)], Body::from_stream(messages)).into_response()
}

struct Relay<F> {
    visit: Visit,
    events: Exchange,
    keepalive: Value,
    translate: F,
    /// How much more output it may carry.
    left: u64,
}

impl<F: FnMut(Event) -> ApiResult<Value>> Relay<F> {
    async fn next(&mut self) -> ApiResult<Option<Value>> {
        let Ok(event) = timeout(KEEPALIVE, self.events.next()).await else {
            return Ok(Some(self.keepalive.clone()));
        };
        let Some(event) = event? else { return Ok(None) };
        let len = match &event {
            Event::Output { data, .. } => data.len().max(1),
            Event::Change(change) => change.name.len().max(1),
            _ => 0,
        };
        let too_much = || ApiError::too_large("the output is over the template's `max_output`");
        self.left = self.left.checked_sub(len as u64).ok_or_else(too_much)?;
        (self.translate)(event).map(Some)
    }

    fn explain(&self, error: ApiError) -> ApiError {
        match self.visit.sandbox.killed.is_cancelled() {
            true => ApiError::unavailable(gone(&self.visit.sandbox.id)),
            false => error,
        }
    }
}

/// The answer to a stream's request that fails before it has begun.
pub fn or_empty_stream(answer: ApiResult<Response>) -> Response {
    answer.unwrap_or_else(|error| {
        (
            [(CONTENT_TYPE, STREAM)],
            envelope(END, &json!({"error": describe(&error)})),
        )
            .into_response()
    })
}
