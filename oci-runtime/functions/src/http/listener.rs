//! Accepts connections, with or without TLS, and drains them at the end.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::response::Response;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::config::{Address, Tls};

/// After an error such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

type Plain = Either<TcpStream, UnixStream>;

pub struct Listener {
    socket: Socket,
    tls: Option<TlsAcceptor>,
    /// With the port that the kernel has chosen, if it was 0.
    pub address: Address,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

/// Listeners that stop together.
#[derive(Clone, Default)]
pub struct Servers {
    stop: CancellationToken,
    connections: TaskTracker,
}

impl Listener {
    pub async fn bind(address: &Address, tls: Option<&Tls>) -> Result<Self> {
        let what = || format!("cannot listen on {address}");
        let tls = tls.map(acceptor).transpose()?;
        let (socket, address) = match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await.with_context(what)?;
                let address = Address::Tcp(listener.local_addr()?);
                (Socket::Tcp(listener), address)
            }
            Address::Unix(path) => {
                let listener = bind_unix(path).with_context(what)?;
                (Socket::Unix(listener, path.clone()), address.clone())
            }
        };
        Ok(Self {
            socket,
            tls,
            address,
        })
    }

    async fn accept(&self) -> io::Result<(Plain, IpAddr)> {
        Ok(match &self.socket {
            Socket::Tcp(listener) => {
                let (stream, client) = listener.accept().await?;
                // It fails for a client that has gone.
                let _ = stream.set_nodelay(true);
                (Either::Left(stream), client.ip())
            }
            Socket::Unix(it, _) => (
                Either::Right(it.accept().await?.0),
                Ipv4Addr::LOCALHOST.into(),
            ),
        })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            // The next start replaces one that is left.
            let _ = fs::remove_file(path);
        }
    }
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = (path.symlink_metadata()).is_ok_and(|it| it.file_type().is_socket());
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o660)).map(|()| listener)
}

fn acceptor(tls: &Tls) -> Result<TlsAcceptor> {
    let what = |path: &Path| format!("cannot use {}", path.display());
    let chain = CertificateDer::pem_file_iter(&tls.certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| what(&tls.certificate))?;
    let key = PrivateKeyDer::from_pem_file(&tls.key).with_context(|| what(&tls.key))?;
    let config = ServerConfig::builder_with_provider(super::crypto());
    let config = config
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    let mut config =
        (config.with_single_cert(chain, key)).with_context(|| what(&tls.certificate))?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

impl Servers {
    pub fn serve_router(&self, listener: Listener, router: Router) {
        let service = TowerToHyperService::new(router);
        self.serve(listener, move |request, _| {
            let answer = service.call(request);
            async move { answer.await.unwrap_or_else(|never| match never {}) }
        });
    }

    pub fn serve<F: Future<Output = Response> + Send + 'static>(
        &self,
        listener: Listener,
        answer: impl Fn(Request<Incoming>, IpAddr) -> F + Clone + Send + Sync + 'static,
    ) {
        let servers = self.clone();
        self.connections.spawn(async move {
            while let Some(accepted) = servers.stop.run_until_cancelled(listener.accept()).await {
                let Ok((stream, client)) = accepted else {
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                };
                let (answer, tls) = (answer.clone(), listener.tls.clone());
                let answer = move |request| answer(request, client);
                (servers.connections).spawn(converse(stream, tls, answer, servers.stop.clone()));
            }
        });
    }

    /// Stops listening at once. The result waits until the last request is answered.
    pub fn drain(&self) -> impl Future<Output = ()> {
        self.stop.cancel();
        self.connections.close();
        self.connections.wait()
    }
}

async fn converse<F: Future<Output = Response> + Send + 'static>(
    stream: Plain,
    tls: Option<TlsAcceptor>,
    answer: impl Fn(Request<Incoming>) -> F,
    stop: CancellationToken,
) {
    let stream = match tls {
        None => Either::Left(stream),
        Some(tls) => match timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await {
            Ok(Ok(secured)) => Either::Right(Box::new(secured)),
            _ => return,
        },
    };
    let service = service_fn(move |request| {
        let answer = answer(request);
        async move { Ok::<_, Infallible>(answer.await) }
    });
    let mut builder = http1::Builder::new();
    let connection =
        (builder.timer(TokioTimer::new())).serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection.with_upgrades());
    if stop
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        // A failure is the client's to notice.
        let _ = connection.await;
    }
}
