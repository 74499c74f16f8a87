//! Reaches a running host through the socket in its state.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use http_body_util::{BodyExt, Full};
use hyper::header::{ACCEPT, HOST};
use hyper::{Method, Request};
use serde_json::Value;
use tokio::io::AsyncBufRead;
use tokio::net::UnixStream;
use tokio_util::io::StreamReader;

use super::STEPS;
use crate::config::Config;
use crate::http::{Key, upstream};

/// Returns the body of a successful answer.
pub async fn request(
    file: &Path,
    method: Method,
    path: &str,
    body: String,
) -> Result<impl AsyncBufRead + Unpin + use<>> {
    let config = Config::load(file).context("give the host's file with --config")?;
    let lack = || {
        format!(
            "{} has no [admin]; add that line, and restart the host",
            file.display()
        )
    };
    let (api, socket) = (config.admin_api().zip(config.admin_socket())).with_context(lack)?;
    let absent = || format!("cannot reach the host of {} at {socket}", file.display());
    let stream = UnixStream::connect(socket.to_string())
        .await
        .with_context(absent)?;
    let request = Request::builder().method(method).uri(path);
    let request = (request.header(HOST, "localhost").header(ACCEPT, STEPS))
        .header(Key::HEADER, Key::read(&api.api_key_file)?.0)
        .body(Full::from(body).map_err(Into::into).boxed_unsync())?;
    let response = upstream::handshake(stream, ())
        .await?
        .send_request(request)
        .await?;
    let (head, body) = response.into_parts();
    if !head.status.is_success() {
        let error: Value =
            serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
        bail!(
            "{}",
            error["message"].as_str().unwrap_or(head.status.as_str())
        );
    }
    let ended = |_| io::Error::other("the host has ended");
    Ok(StreamReader::new(body.into_data_stream().map_err(ended)))
}
