//! The routes of the functions' listener.

use std::net::IpAddr;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::{Request, Response, Uri};

use super::refusal::{self, Refusal};
use super::{Functions, exchange, metrics};
use crate::config::{HEALTH, METRICS};
use crate::support::lock;

/// What one listener serves, beside `/healthz`.
#[derive(Clone, Copy)]
pub struct Routes {
    pub functions: bool,
    pub metrics: bool,
}

impl Routes {
    pub async fn answer(
        self,
        all: &Functions,
        request: Request<Incoming>,
        client: IpAddr,
    ) -> Response<Body> {
        match split(request.uri()) {
            Some((METRICS, _)) if self.metrics => {
                refusal::text(lock(&all.metrics).text(), metrics::CONTENT_TYPE)
            }
            Some((HEALTH, _)) => {
                all.has_started.cancelled().await;
                refusal::text("ok\n".into(), "text/plain")
            }
            Some((name, path)) if self.functions => match all.current(name).await {
                Ok(version) => exchange::forward(version, request, path, client).await,
                Err(refusal) => refusal.response(),
            },
            _ => Refusal::NoSuchFunction.response(),
        }
    }
}

/// The first segment of the path, and the rest.
fn split(uri: &Uri) -> Option<(&str, Uri)> {
    let whole = uri.path_and_query()?.as_str().strip_prefix('/')?;
    let (name, rest) = whole.split_at(whole.find(['/', '?']).unwrap_or(whole.len()));
    let rest = format!("/{}", rest.strip_prefix('/').unwrap_or(rest));
    Some((name, rest.parse().ok()?))
}

#[test]
fn a_function_sees_what_follows_its_name() {
    for (whole, rest) in [
        ("/f", "/"),
        ("/f/", "/"),
        ("/f?a=/b", "/?a=/b"),
        ("/f//x/%2F?y", "//x/%2F?y"),
        ("http://host/f/x", "/x"),
    ] {
        let uri = whole.parse().unwrap();
        let (name, path) = split(&uri).unwrap();
        assert_eq!((name, path.to_string().as_str()), ("f", rest));
    }
}
