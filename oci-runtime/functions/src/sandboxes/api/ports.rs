//! Carries a request to a server in a sandbox.

use std::error::Error;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use hyper::{StatusCode, Uri};

use super::{ID, PORT, TOKEN};
use crate::http::{ApiError, ApiResult, is_same_secret, proxy, upstream};
use crate::sandboxes::agent;
use crate::sandboxes::sandbox::{Sandbox, Visitor};
use crate::support::lock;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

fn is_allowed(sandbox: &Sandbox, request: &Request) -> bool {
    let (record, given) = (lock(&sandbox.record), request.headers().get(TRAFFIC_TOKEN));
    let is_public = record.is_public_under(&sandbox.host.limits);
    is_public || given.is_some_and(|it| is_same_secret(it.as_bytes(), &record.traffic_token))
}

pub async fn forward(
    sandbox: &Arc<Sandbox>,
    port: u16,
    mut request: Request,
) -> ApiResult<Response> {
    if !is_allowed(sandbox, &request) {
        let message = "the header E2b-Traffic-Access-Token is missing or wrong";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let keys = sandbox.keys();
    let too_large = || ApiError::too_large("the request is over the template's `max_body`");
    (keys
        .max_body
        .0
        .checked_sub(request.body().size_hint().lower()))
    .ok_or_else(too_large)?;
    let visit = Arc::new(super::visit(sandbox, Visitor::Port).await?);
    // The SDKs look for the first words.
    let closed = || {
        ApiError::unavailable(format_args!(
            "the port is not open: nothing listens on {port} in the sandbox"
        ))
    };
    let stream = agent::dial(&visit.vm.guest, port)
        .await?
        .ok_or_else(closed)?;
    let mut connection = upstream::handshake(stream, visit.clone()).await?;

    let path = request.uri().path_and_query().cloned();
    let upgrade = proxy::prepare_request(&mut request, path.map_or_else(Uri::default, Uri::from));
    for name in [ID, PORT, TOKEN, TRAFFIC_TOKEN] {
        request.headers_mut().remove(name);
    }
    let request = request.map(|body| Limited::new(body, keys.max_body.0 as usize).boxed_unsync());
    let explain = |error: hyper::Error| match error.source() {
        Some(cause) if cause.is::<LengthLimitError>() => too_large(),
        _ => ApiError::unavailable(format_args!("the server on port {port} failed: {error}")),
    };
    let mut response = connection.send_request(request).await.map_err(explain)?;
    if let Some(tunnel) =
        proxy::prepare_response(&mut response, upgrade).map_err(ApiError::unavailable)?
    {
        tokio::spawn(async move { visit.vm.ended.run_until_cancelled(tunnel).await });
    }
    Ok(response.map(|body| Body::new(Limited::new(body, keys.max_output.0 as usize))))
}
