//! TLS 1.3, on which each end proves itself to the other.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::link::{Timed, patiently};

/// How long a stranger can keep the real sender waiting.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Files {
    /// This host's certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authority that must have signed the other host's certificate
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

struct Credentials {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    authorities: RootCertStore,
}

impl Files {
    fn load(&self) -> Result<Credentials> {
        let mut authorities = RootCertStore::empty();
        for certificate in read_pem(&self.tls_ca, "--tls-ca")? {
            authorities.add(certificate).context("invalid --tls-ca")?;
        }
        Ok(Credentials {
            chain: read_pem(&self.tls_cert, "--tls-cert")?,
            key: read_pem(&self.tls_key, "--tls-key")?.remove(0),
            authorities,
        })
    }
}

#[expect(deprecated, reason = "its successor takes minutes to compile")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// There is at least one.
fn read_pem<T: PemObject>(path: &Option<PathBuf>, flag: &str) -> Result<Vec<T>> {
    let path = path
        .as_ref()
        .with_context(|| format!("a tls: link needs {flag}"))?;
    let what = || format!("cannot use {flag} {}", path.display());
    let items = T::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let items = items.with_context(what)?;
    ensure!(!items.is_empty(), "{}: it holds none in PEM", what());
    Ok(items)
}

pub fn connect(
    address: &str,
    files: &Files,
    limit: Duration,
) -> Result<StreamOwned<ClientConnection, Timed>> {
    let own = files.load()?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(own.authorities);
    let config = config
        .with_client_auth_cert(own.chain, own.key)
        .context("invalid --tls-key")?;
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
    let dial = || {
        let mut last = Err(io::ErrorKind::NotFound.into());
        for candidate in address.to_socket_addrs()? {
            last = last.or_else(|_| TcpStream::connect_timeout(&candidate, limit));
        }
        last
    };
    let socket = patiently(dial).with_context(|| format!("no receiver is at {address}"))?;
    socket.set_nodelay(true)?;
    let mut socket = Timed::over(socket, limit)?;
    let mut connection = ClientConnection::new(Arc::new(config), name)?;
    let handshake = connection.complete_io(&mut socket);
    handshake.with_context(|| format!("the TLS handshake with {address} failed"))?;
    Ok(StreamOwned::new(connection, socket))
}

/// Turns strangers away, and goes on waiting.
pub fn accept(
    address: &str,
    files: &Files,
    limit: Duration,
) -> Result<StreamOwned<ServerConnection, Timed>> {
    let own = files.load()?;
    let verifier =
        WebPkiClientVerifier::builder_with_provider(own.authorities.into(), provider()).build()?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier);
    let config = Arc::new(
        config
            .with_single_cert(own.chain, own.key)
            .context("invalid --tls-key")?,
    );
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    loop {
        let (socket, peer) = listener.accept()?;
        let mut connection = ServerConnection::new(config.clone())?;
        let mut greet = || {
            socket.set_nodelay(true)?;
            let mut link = Timed::over(&socket, limit)?;
            link.deadline = Some(Instant::now() + HANDSHAKE_LIMIT);
            while connection.is_handshaking() {
                connection.complete_io(&mut link).inspect_err(|_| {
                    // Closing on unread bytes would reset the link before the alert is read.
                    let _ = socket.shutdown(Shutdown::Write);
                    let _ = io::copy(&mut link, &mut io::sink());
                })?;
            }
            link.deadline = None;
            io::Result::Ok(link)
        };
        match greet() {
            Ok(link) => return Ok(StreamOwned::new(connection, link)),
            Err(error) => log::warn!("turned {peer} away: {error}"),
        }
    }
}
