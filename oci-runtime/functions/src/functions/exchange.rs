//! Carries one request to a clone, and its answer back.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use http_body_util::channel::{Channel, Sender};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri};
use tokio::time::{Instant, timeout_at};

use super::Version;
use super::pool::{Lease, Pool};
use super::refusal::{ERROR_HEADER, Refusal};
use crate::http::proxy::{self, Upgrade};
use crate::http::upstream::{self, Connection, RequestBody};

/// An answer that says it is no longer than this is passed on whole, or replaced by an error.
const HELD_BACK: u64 = 64 << 10;
/// How many clones are tried for a request that none has seen.
const ATTEMPTS: usize = 3;

/// `path` is what follows the function's name.
pub async fn forward(
    version: Arc<Version>,
    mut request: Request<Incoming>,
    path: Uri,
    client: IpAddr,
) -> Response<Body> {
    let (pool, start) = (&version.pool, Instant::now());
    let deadline = start + pool.function.timeout.0;
    let answer = async {
        let upgrade = proxy::prepare_request(&mut request, path);
        let request = rewrite(pool, request, client)?;
        let (call, response) = deliver(&version, request).await?;
        call.pass_on(response, upgrade, deadline).await
    };
    let answer = timeout_at(deadline, answer).await;
    let answer = answer.unwrap_or(Err(Refusal::TooSlow));
    if let Err(Refusal::Failed(cause) | Refusal::NotStarted(cause)) = &answer {
        pool.log
            .say(format_args!("{}: a request failed: {cause}", pool.name));
    }
    let response = answer.unwrap_or_else(Refusal::response);
    pool.counters.count(response.status().as_u16());
    (pool.counters.response_time).observe(start.elapsed().as_secs_f64());
    response
}

fn rewrite(
    pool: &Pool,
    request: Request<Incoming>,
    client: IpAddr,
) -> Result<Request<RequestBody>, Refusal> {
    let ((mut head, body), limit) = (request.into_parts(), pool.function.max_body.0);
    if body.size_hint().lower() > limit {
        return Err(Refusal::TooLarge);
    }
    let headers = &mut head.headers;
    let value = |text: String| HeaderValue::try_from(text).map_err(Refusal::failed);
    headers.append("x-forwarded-for", value(client.to_string())?);
    headers.insert("x-forwarded-prefix", value(format!("/{}", pool.name))?);
    let body = Limited::new(body, limit as usize).boxed_unsync();
    Ok(Request::from_parts(head, body))
}

/// A request that a clone is answering.
struct Call {
    lease: Lease,
    connection: Connection,
    version: Arc<Version>,
}

async fn deliver(
    version: &Arc<Version>,
    mut request: Request<RequestBody>,
) -> Result<(Call, Response<Incoming>), Refusal> {
    let pool = &version.pool;
    let (place, port) = (pool.admit().await?, pool.function.port());
    let (mut lease, mut attempts) = (pool.lease(place.clone()), 1);
    loop {
        let (mut connection, is_new) = match connect(&lease, port).await {
            Ok(connected) => connected,
            Err(refusal) if attempts == ATTEMPTS => return Err(refusal),
            Err(_) => {
                drop(lease);
                (lease, attempts) = (pool.lease(place.clone()), attempts + 1);
                continue;
            }
        };
        let mut error = match connection.try_send_request(request).await {
            Ok(response) => {
                let call = Call {
                    lease,
                    connection,
                    version: version.clone(),
                };
                return Ok((call, response));
            }
            Err(error) => error,
        };
        request = match error.take_message() {
            // The server had closed an idle connection.
            Some(unsent) if !is_new => unsent,
            _ => return Err(explain(&error.into_error())),
        };
    }
}

/// Also says whether the connection is new.
async fn connect(lease: &Lease, port: u16) -> Result<(Connection, bool), Refusal> {
    while let Some(mut connection) = lease.idle_connection() {
        if connection.ready().await.is_ok() {
            return Ok((connection, false));
        }
    }
    let connected = upstream::connect(&lease.instance().await?, port).await;
    let connection = connected.map_err(|error| Refusal::NotStarted(error.to_string()))?;
    Ok((connection, true))
}

fn explain(error: &hyper::Error) -> Refusal {
    match error.source() {
        Some(cause) if cause.is::<LengthLimitError>() => Refusal::TooLarge,
        Some(cause) => Refusal::Failed(format!("{error}: {cause}")),
        None => Refusal::failed(error),
    }
}

impl Call {
    async fn pass_on(
        self,
        mut response: Response<Incoming>,
        upgrade: Option<Upgrade>,
        deadline: Instant,
    ) -> Result<Response<Body>, Refusal> {
        let length = response.body().size_hint().exact();
        let is_framed =
            length.is_some() || response.headers().contains_key(header::TRANSFER_ENCODING);
        let tunnel = proxy::prepare_response(&mut response, upgrade).map_err(Refusal::failed)?;
        let (mut head, body) = response.into_parts();
        head.headers.remove(ERROR_HEADER);
        if let Some(tunnel) = tunnel {
            tokio::spawn(async move {
                tunnel.await;
                self.finish();
            });
            return Ok(Response::from_parts(head, Body::empty()));
        }
        if length.is_some_and(|length| length <= HELD_BACK) {
            let whole = body.collect().await.map_err(|error| explain(&error))?;
            self.finish();
            return Ok(Response::from_parts(head, whole.to_bytes().into()));
        }
        let (mut sender, stream) = Channel::new(1);
        // A task of its own, so that a client that stops reading cannot keep the clone.
        tokio::spawn(async move {
            let copied = timeout_at(deadline, self.copy(body, is_framed, &mut sender)).await;
            if !matches!(copied, Ok(Some(()))) {
                sender.abort(io::ErrorKind::UnexpectedEof.into());
            }
        });
        Ok(Response::from_parts(head, Body::new(stream)))
    }

    fn finish(self) {
        self.lease.finish(self.connection);
    }

    async fn copy(
        self,
        mut body: Incoming,
        is_framed: bool,
        sender: &mut Sender<Bytes, io::Error>,
    ) -> Option<()> {
        while let Some(frame) = body.frame().await {
            sender.send(frame.ok()?).await.ok()?;
        }
        if !is_framed {
            // Such an answer ends when the connection does, which a crash also brings about.
            let instance = self.lease.instance().await.ok()?;
            upstream::dial(&instance, self.version.pool.function.port())
                .await
                .ok()?;
        }
        self.finish();
        Some(())
    }
}
