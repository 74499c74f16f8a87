//! E2B's API. One listener has the control routes, and what E2B serves from inside a sandbox.

mod connect;
mod control;
mod files;
mod filesystem;
mod listing;
mod ports;
mod process;
mod requests;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{HeaderMap, StatusCode};
use tower_service::Service;

use super::Sandboxes;
use super::sandbox::{Sandbox, Visit, Visitor};
use crate::http::{ApiError, ApiResult, Key, is_same_secret};
use crate::support::lock;

/// Where E2B's daemon listens in its sandboxes.
const ENVD_PORT: u16 = 49983;
const ID: &str = "e2b-sandbox-id";
const PORT: &str = "e2b-sandbox-port";
const TOKEN: &str = "x-access-token";
const FILES: &str = "/files";

pub fn router(all: Arc<Sandboxes>, key: Key) -> Router {
    let control = key.guard(control::router(all.clone()));
    Router::new().fallback(async move |request: Request| {
        let found = match destination(request.headers()) {
            Some((id, port)) => all
                .find(id)
                .map(|sandbox| (sandbox, port))
                .map_err(as_bad_gateway),
            None if request.uri().path() == FILES => {
                files::signer(&all, &request).map(|it| (it, ENVD_PORT))
            }
            None => return control.clone().call(request).await.into_response(),
        };
        let is_rpc =
            connect::is_call(&request) && !matches!(found, Ok((_, port)) if port != ENVD_PORT);
        let answer = match found {
            Ok((sandbox, ENVD_PORT)) => serve_envd(&sandbox, request).await,
            Ok((sandbox, port)) => ports::forward(&sandbox, port, request).await,
            Err(error) => Err(error),
        };
        answer.unwrap_or_else(|error| {
            if is_rpc {
                connect::refusal(&error)
            } else {
                error.into_response()
            }
        })
    })
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The sandbox and the port that the headers name, or a host name such as `8080-ID.example.com`.
fn destination(headers: &HeaderMap) -> Option<(&str, u16)> {
    if let Some(id) = header(headers, ID) {
        return Some((
            id,
            header(headers, PORT).map_or(Some(ENVD_PORT), |port| port.parse().ok())?,
        ));
    }
    let (port, id) = header(headers, HOST.as_str())?
        .split_once('.')?
        .0
        .split_once('-')?;
    // An address such as 10-0-0-1.example.com is the host's own.
    Some((id, port.parse().ok()?)).filter(|_| id.len() == 20 && !id.contains('-'))
}

/// Here a 404 is about a file or a command.
fn as_bad_gateway(error: ApiError) -> ApiError {
    match error.status {
        StatusCode::NOT_FOUND => ApiError::unavailable(error),
        _ => error,
    }
}

async fn visit(sandbox: &Arc<Sandbox>, visitor: Visitor) -> ApiResult<Visit> {
    sandbox.visit(visitor).await.map_err(as_bad_gateway)
}

fn unauthorized(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, message)
}

async fn serve_envd(sandbox: &Arc<Sandbox>, request: Request) -> ApiResult<Response> {
    let (path, token) = (
        request.uri().path().to_owned(),
        lock(&sandbox.record).token.clone(),
    );
    let has_token =
        (request.headers().get(TOKEN)).is_some_and(|it| is_same_secret(it.as_bytes(), &token));
    if !(has_token || path == FILES && files::is_signed_with(&token, &request)) {
        return Err(unauthorized(
            "the header X-Access-Token, or the signature, is missing, wrong or expired",
        ));
    }
    match path.split_at(path.rfind('/').unwrap_or(0)) {
        ("", "/health") => visit(sandbox, Visitor::Owner)
            .await
            .map(|_| StatusCode::NO_CONTENT.into_response()),
        ("", FILES) => files::serve(visit(sandbox, Visitor::Owner).await?, request).await,
        ("/process.Process", method) => {
            process::serve(visit(sandbox, Visitor::Owner).await?, method, request).await
        }
        ("/filesystem.Filesystem", method) => {
            filesystem::serve(visit(sandbox, Visitor::Owner).await?, method, request).await
        }
        _ => Err(ApiError::unsupported(format_args!("{path} in a sandbox"))),
    }
}

/// The SDKs give it as the name of a Basic authorization.
fn user(headers: &HeaderMap) -> Option<String> {
    let encoded = header(headers, AUTHORIZATION.as_str())?.strip_prefix("Basic ")?;
    let text = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    text.split(':')
        .next()
        .filter(|name| !name.is_empty())
        .map(Into::into)
}

fn timestamp(time: std::time::SystemTime) -> String {
    // RFC 3339 ends with the year 9999.
    let last = std::time::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(std::time::UNIX_EPOCH, last)).to_string()
}

#[test]
fn only_a_sandboxs_host_name_is_taken_for_one() {
    let find = |host: &str| {
        let headers = HeaderMap::from_iter([(HOST, host.parse().unwrap())]);
        destination(&headers).map(|(id, port)| format!("{id}:{port}"))
    };
    let id = "0123456789abcdef0123";
    assert_eq!(
        find(&format!("80-{id}.a.org:3000")),
        Some(format!("{id}:80"))
    );
    assert_eq!(
        ["api.a.org", "10-0-0-1.a.org", "127.0.0.1:3000"].map(find),
        [None, None, None]
    );
}
