//! HTTP connections to the server in a VM.

use std::sync::Arc;

use anyhow::Result;
use http_body_util::combinators::BoxBody;
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use runxc_lifecycle::Sandbox;
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

pub type RequestBody = BoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;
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
    let stream = TokioIo::new(dial(instance, port).await?);
    let mut builder = http1::Builder::new();
    let (sender, connection) = builder.max_buf_size(MAX_BUFFER).handshake(stream).await?;
    tokio::spawn(connection);
    Ok(sender)
}
