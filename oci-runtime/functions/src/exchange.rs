//! Carries one request to a clone, and its answer back.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use http_body_util::channel::{Channel, Sender};
use http_body_util::{BodyExt, Either, LengthLimitError, Limited};
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, Uri, Version};
use tokio::time::{Instant, timeout_at};

use crate::pool::{Lease, Pool};
use crate::refusal::{Body, ERROR_HEADER, Refusal};
use crate::say;
use crate::upstream::{self, Connection, RequestBody};

/// An answer that says it is no longer than this is passed on whole, or replaced by an error.
const HELD_BACK: u64 = 64 << 10;
/// How many clones are tried for a request that none has seen.
const ATTEMPTS: usize = 3;
/// These concern one connection, and do not pass a proxy.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// `path` is what follows the function's name.
pub async fn forward(
    pool: &Arc<Pool>,
    request: Request<Incoming>,
    path: Uri,
    client: IpAddr,
) -> Response<Body> {
    let start = Instant::now();
    let deadline = start + pool.function.timeout.0;
    let answer = async {
        let request = rewrite(pool, request, path, client)?;
        let (call, response) = deliver(pool, request).await?;
        call.pass_on(response, deadline).await
    };
    let answer = timeout_at(deadline, answer).await;
    let answer = answer.unwrap_or(Err(Refusal::TooSlow));
    if let Err(Refusal::Failed(cause) | Refusal::NotStarted(cause)) = &answer {
        say(format_args!("{}: a request failed: {cause}", pool.name));
    }
    let response = answer.unwrap_or_else(Refusal::response);
    pool.counters.count(response.status().as_u16());
    (pool.counters.response_time).observe(start.elapsed().as_secs_f64());
    response
}

fn rewrite(
    pool: &Pool,
    request: Request<Incoming>,
    path: Uri,
    client: IpAddr,
) -> Result<Request<RequestBody>, Refusal> {
    let ((mut head, body), limit) = (request.into_parts(), pool.function.max_body.0);
    if body.size_hint().lower() > limit {
        return Err(Refusal::TooLarge);
    }
    (head.uri, head.version) = (path, Version::HTTP_11);
    let headers = &mut head.headers;
    strip(headers);
    if body.size_hint().exact().is_none() {
        headers.insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        );
    }
    let localhost = HeaderValue::from_static("localhost");
    headers.entry(header::HOST).or_insert(localhost);
    let value = |text: String| HeaderValue::try_from(text).map_err(Refusal::failed);
    headers.append("x-forwarded-for", value(client.to_string())?);
    headers.insert("x-forwarded-prefix", value(format!("/{}", pool.name))?);
    let body = Limited::new(body, limit as usize).boxed();
    Ok(Request::from_parts(head, body))
}

fn strip(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter();
    let named = named.filter_map(|value| value.to_str().ok());
    let named = named.flat_map(|value| value.split(','));
    let named: Vec<_> = named.map(|name| name.trim().to_owned()).collect();
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// A request that a clone is answering.
struct Call {
    lease: Lease,
    connection: Connection,
    port: u16,
}

async fn deliver(
    pool: &Arc<Pool>,
    mut request: Request<RequestBody>,
) -> Result<(Call, Response<Incoming>), Refusal> {
    let (place, port) = (pool.admit().await?, pool.function.port.get());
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
                    port,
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
        response: Response<Incoming>,
        deadline: Instant,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, body) = response.into_parts();
        let length = body.size_hint().exact();
        let is_framed = length.is_some() || head.headers.contains_key(header::TRANSFER_ENCODING);
        head.version = Version::HTTP_11;
        strip(&mut head.headers);
        head.headers.remove(ERROR_HEADER);
        if length.is_some_and(|length| length <= HELD_BACK) {
            let whole = body.collect().await.map_err(|error| explain(&error))?;
            self.lease.finish(self.connection);
            let whole = Either::Left(whole.to_bytes().into());
            return Ok(Response::from_parts(head, whole));
        }
        let (mut sender, stream) = Channel::new(1);
        // A task of its own, so that a client that stops reading cannot keep the clone.
        tokio::spawn(async move {
            let copied = timeout_at(deadline, self.copy(body, is_framed, &mut sender)).await;
            if !matches!(copied, Ok(Some(()))) {
                sender.abort(io::ErrorKind::UnexpectedEof.into());
            }
        });
        Ok(Response::from_parts(head, Either::Right(stream)))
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
            upstream::dial(&instance, self.port).await.ok()?;
        }
        self.lease.finish(self.connection);
        Some(())
    }
}

#[test]
fn headers_of_one_hop_are_removed() {
    let pairs = [
        ("connection", "close, X-Secret"),
        ("x-secret", "1"),
        ("transfer-encoding", "chunked"),
        ("content-length", "5"),
        ("accept", "*/*"),
    ];
    let pairs = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let mut headers = HeaderMap::from_iter(pairs);
    strip(&mut headers);
    assert_eq!(Vec::from_iter(headers.keys()), ["accept"]);
}
