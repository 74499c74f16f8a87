//! `GET` and `POST /files`, which carry a file's content.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Query, Request};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use futures_util::{Stream, TryStreamExt, stream};
use hyper::body::Body as _;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{Method, StatusCode};
use runxc_protocol::MAX_CHUNK;
use runxc_protocol::agent::{Event, FileAction};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_util::io::{ReaderStream, StreamReader};

use super::filesystem::name_of;
use super::{header, unauthorized};
use crate::http::{ApiError, ApiResult, is_same_secret};
use crate::sandboxes::Sandboxes;
use crate::sandboxes::agent::{Exchange, on_file};
use crate::sandboxes::sandbox::{Sandbox, Visit};
use crate::support::lock;

const METADATA: &str = "x-metadata-";
const MAX_FILES: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    path: String,
    username: Option<String>,
    signature: String,
    signature_expiration: Option<u32>,
}

impl Options {
    fn of(request: &Request) -> ApiResult<Self> {
        Query::try_from_uri(request.uri())
            .map(|query| query.0)
            .map_err(ApiError::invalid)
    }

    fn is_signed_with(&self, token: &str, method: &Method) -> bool {
        let operation = if method == Method::GET {
            "read"
        } else {
            "write"
        };
        let mut text = format!(
            "{}:{operation}:{}:{token}",
            self.path,
            self.username.as_deref().unwrap_or("")
        );
        text.extend(self.signature_expiration.map(|end| format!(":{end}")));
        let right = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text)));
        let has_expired =
            |end: u32| UNIX_EPOCH + Duration::from_secs(end.into()) < SystemTime::now();
        is_same_secret(self.signature.as_bytes(), &right)
            && !self.signature_expiration.is_some_and(has_expired)
    }
}

pub fn is_signed_with(token: &str, request: &Request) -> bool {
    Options::of(request).is_ok_and(|options| options.is_signed_with(token, request.method()))
}

/// Without a wildcard domain, only its signature tells which sandbox a URL is for.
pub fn signer(all: &Sandboxes, request: &Request) -> ApiResult<Arc<Sandbox>> {
    let options = Options::of(request)?;
    let has_signed =
        |it: &Arc<Sandbox>| options.is_signed_with(&lock(&it.record).token, request.method());
    // Each sandbox costs a hash of these.
    let is_short = request
        .uri()
        .query()
        .is_some_and(|query| query.len() <= 4096);
    let found = all.list().into_iter().filter(|_| is_short).find(has_signed);
    found.ok_or_else(|| unauthorized("the signature is missing, wrong or expired"))
}

pub async fn serve(visit: Visit, request: Request) -> ApiResult<Response> {
    let mut options = Options::of(&request)?;
    match *request.method() {
        Method::GET => download(visit, options).await,
        Method::POST => {
            let metadata = request.headers().iter().filter_map(|(name, value)| {
                Some((
                    name.as_str().strip_prefix(METADATA)?.into(),
                    value.to_str().ok()?.into(),
                ))
            });
            let upload = Upload {
                user: options.username.take(),
                metadata: metadata.collect(),
                left: visit.sandbox.keys().max_body.0,
                visit,
            };
            Ok(Json(upload.take(&options.path, request).await?).into_response())
        }
        _ => Err(ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "/files takes GET and POST",
        )),
    }
}

async fn download(visit: Visit, options: Options) -> ApiResult<Response> {
    let call = on_file(options.username, &options.path, FileAction::Read);
    let mut events = Exchange::start(&visit.vm.guest, &call).await?;
    let too_large = || ApiError::too_large("the file is over the template's `max_output`");
    let limit = visit.sandbox.keys().max_output.0;
    limit
        .checked_sub(events.entry().await?.size)
        .ok_or_else(too_large)?;
    // The size does not bound it: the file may grow, or be one of /proc.
    let chunks = stream::try_unfold(
        (visit, events, limit),
        move |(visit, mut events, left)| async move {
            let Some(Event::Output { data, .. }) = events.next().await? else {
                return ApiResult::Ok(None);
            };
            let left = left
                .checked_sub(data.len().max(1) as u64)
                .ok_or_else(too_large)?;
            Ok(Some((data.into_vec(), (visit, events, left))))
        },
    );
    Ok((
        [(CONTENT_TYPE, "application/octet-stream")],
        Body::from_stream(chunks),
    )
        .into_response())
}

struct Upload {
    visit: Visit,
    user: Option<String>,
    metadata: BTreeMap<String, String>,
    /// How many more bytes it may bring.
    left: u64,
}

fn over_the_limit() -> ApiError {
    ApiError::too_large("the upload is over the template's `max_body`")
}

impl Upload {
    async fn take(mut self, path: &str, request: Request) -> ApiResult<Vec<Value>> {
        let (head, body) = request.into_parts();
        self.left
            .checked_sub(body.size_hint().lower())
            .ok_or_else(over_the_limit)?;
        let bytes = body.into_data_stream().map_err(io::Error::other);
        let kind = header(&head.headers, CONTENT_TYPE.as_str()).unwrap_or_default();
        match (
            header(&head.headers, CONTENT_ENCODING.as_str()),
            multer::parse_boundary(kind),
        ) {
            (None, Ok(boundary)) => self.take_form(path, bytes, boundary).await,
            (None, Err(_)) => Ok(vec![self.write(path, bytes).await?]),
            (Some("gzip"), Err(_)) => {
                let plain = ReaderStream::with_capacity(
                    GzipDecoder::new(StreamReader::new(bytes)),
                    MAX_CHUNK,
                );
                Ok(vec![self.write(path, plain).await?])
            }
            _ => Err(ApiError::unsupported("that Content-Encoding")),
        }
    }

    /// A path in the URL is that of the only file.
    async fn take_form(
        mut self,
        path: &str,
        bytes: impl Stream<Item = io::Result<Bytes>> + Send,
        boundary: String,
    ) -> ApiResult<Vec<Value>> {
        let limit =
            multer::Constraints::new().size_limit(multer::SizeLimit::new().whole_stream(self.left));
        let (mut form, mut written) = (
            multer::Multipart::with_constraints(bytes, boundary, limit),
            Vec::new(),
        );
        let explain = |error| match error {
            multer::Error::StreamSizeExceeded { .. } => over_the_limit(),
            error => ApiError::invalid(error),
        };
        while let Some(field) = form.next_field().await.map_err(explain)? {
            let most = if path.is_empty() { MAX_FILES } else { 1 };
            if written.len() == most {
                return Err(ApiError::too_large(format_args!(
                    "this upload takes at most {most} files"
                )));
            }
            let own = field
                .file_name()
                .filter(|_| path.is_empty())
                .unwrap_or(path)
                .to_owned();
            written.push(self.write(&own, field.map_err(explain)).await?);
        }
        Ok(written)
    }

    async fn write<E: Into<anyhow::Error>>(
        &mut self,
        path: &str,
        content: impl Stream<Item = Result<Bytes, E>>,
    ) -> ApiResult<Value> {
        let call = on_file(
            self.user.clone(),
            path,
            FileAction::Write {
                metadata: self.metadata.clone(),
            },
        );
        let (mut file, mut content) = (
            Exchange::start(&self.visit.vm.guest, &call).await?,
            pin!(content),
        );
        let explain = |error: E| error.into().downcast().unwrap_or_else(ApiError::invalid);
        while let Some(bytes) = content.try_next().await.map_err(explain)? {
            self.left = self
                .left
                .checked_sub(bytes.len() as u64)
                .ok_or_else(over_the_limit)?;
            file.write(&bytes).await?;
        }
        let entry = file.end_write().await?;
        Ok(
            json!({"name": name_of(&entry), "path": entry.path, "type": "file", "metadata": entry.metadata}),
        )
    }
}

#[test]
fn a_signature_holds_for_one_path_operation_and_time() {
    let signed = |path: &str, end| Options {
        path: path.into(),
        username: None,
        signature: format!(
            "v1_{}",
            BASE64_STANDARD_NO_PAD.encode(Sha256::digest(format!("/a:read::t:{end}")))
        ),
        signature_expiration: Some(end),
    };
    assert!(signed("/a", u32::MAX).is_signed_with("t", &Method::GET));
    assert!(!signed("/a", u32::MAX).is_signed_with("t", &Method::POST));
    assert!(!signed("/a", u32::MAX).is_signed_with("u", &Method::GET));
    assert!(!signed("/b", u32::MAX).is_signed_with("t", &Method::GET));
    assert!(!signed("/a", 1).is_signed_with("t", &Method::GET));
}
