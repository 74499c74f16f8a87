//! HTTP connections to the server in a VM.

use std::sync::Arc;

use anyhow::Result;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use runxc_lifecycle::Sandbox;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

pub type RequestBody = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;
pub type Connection = SendRequest<RequestBody>;

/// Bounds the head of an answer, which the guest writes.
const MAX_BUFFER: usize = 128 << 10;

pub async fn dial(instance: &Arc<Sandbox>, port: u16) -> Result<UnixStream> {
    // A guest that hangs must not be kept alive by the wait for it.
    let dialler = instance.dialler();
    let stream = spawn_blocking(move || dialler(port)).await??;
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?)
}

pub async fn connect(instance: &Arc<Sandbox>, port: u16) -> Result<Connection> {
    handshake(dial(instance, port).await?, ()).await
}

/// `kept` is dropped with the connection.
pub async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    kept: impl Send + 'static,
) -> Result<Connection> {
    let stream = TokioIo::new(stream);
    let mut builder = http1::Builder::new();
    let (sender, connection) = builder.max_buf_size(MAX_BUFFER).handshake(stream).await?;
    tokio::spawn(async move {
        // Its request hears of a failure.
        let _ = connection.with_upgrades().await;
        drop(kept);
    });
    Ok(sender)
}
