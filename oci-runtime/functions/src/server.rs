//! Accepts connections, routes their requests, and drains them at the end.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::config::{Config, HEALTH, METRICS};
use crate::metrics::{self, Metrics};
use crate::pool::{LOST, Pool};
use crate::refusal::{self, Body, Refusal};
use crate::{exchange, say};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);
/// After an error such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For the last answers to leave, after the longest time limit.
const DRAIN_MARGIN: Duration = Duration::from_secs(1);

pub struct Server {
    main: TcpListener,
    metrics: Option<TcpListener>,
}

/// What one listener serves.
struct Routes {
    pools: BTreeMap<String, Arc<Pool>>,
    metrics: Option<Arc<Metrics>>,
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}"))
}

async fn accept(listener: Option<&TcpListener>) -> (TcpStream, SocketAddr) {
    let Some(listener) = listener else {
        return pending().await;
    };
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

impl Server {
    pub async fn bind(config: &Config) -> Result<Self> {
        Ok(Self {
            main: bind(config.listen.unwrap_or(DEFAULT_ADDRESS)).await?,
            metrics: match config.metrics_listen {
                Some(address) => Some(bind(address).await?),
                None => None,
            },
        })
    }

    /// Returns once it has been told to stop, and the last request is answered.
    pub async fn run(self, pools: BTreeMap<String, Arc<Pool>>, metrics: Metrics) -> Result<()> {
        let longest = pools.values().map(|pool| pool.function.timeout.0).max();
        let metrics = Some(Arc::new(metrics));
        let main = Arc::new(Routes {
            pools,
            metrics: metrics.clone().filter(|_| self.metrics.is_none()),
        });
        let pools = BTreeMap::new();
        let aside = Arc::new(Routes { pools, metrics });
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut stop = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        say(format_args!("listening on {}", self.main.local_addr()?));

        let connections = GracefulShutdown::new();
        let result = loop {
            let (routes, (stream, client)) = tokio::select! {
                accepted = accept(Some(&self.main)) => (main.clone(), accepted),
                accepted = accept(self.metrics.as_ref()) => (aside.clone(), accepted),
                () = stop() => break Ok(()),
                () = LOST.notified() => break Err(anyhow!("the process that makes clones has ended")),
            };
            let _ = stream.set_nodelay(true);
            let service = service_fn(move |request| {
                let routes = routes.clone();
                async move { Ok::<_, Infallible>(routes.answer(request, client.ip()).await) }
            });
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new());
            tokio::spawn(
                connections.watch(builder.serve_connection(TokioIo::new(stream), service)),
            );
        };
        drop(self);
        say("draining");
        tokio::select! {
            () = connections.shutdown() => {}
            () = sleep(longest.unwrap_or_default() + DRAIN_MARGIN) => {}
            () = stop() => {}
        }
        result
    }
}

impl Routes {
    async fn answer(&self, request: Request<Incoming>, client: IpAddr) -> Response<Body> {
        let Some((name, path)) = split(request.uri()) else {
            return Refusal::NoSuchFunction.response();
        };
        match (name, self.pools.get(name), &self.metrics) {
            (_, Some(pool), _) => exchange::forward(pool, request, path, client).await,
            (METRICS, _, Some(all)) => refusal::text(all.text(), metrics::CONTENT_TYPE),
            (HEALTH, ..) => refusal::text("ok\n".into(), "text/plain"),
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
