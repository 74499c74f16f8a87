//! The answers that the host gives itself.

use std::fmt::Display;

use axum::body::Body;
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};

/// Tells the host's errors from a function's own.
pub const ERROR_HEADER: &str = "runxc-fn-error";

#[derive(Clone, Debug)]
pub enum Refusal {
    NoSuchFunction,
    TooLarge,
    Busy,
    /// No clone got the request.
    NotStarted(String),
    /// A clone may have acted on it.
    Failed(String),
    TooSlow,
}

impl Refusal {
    pub fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    pub fn response(self) -> Response<Body> {
        let (status, word, message) = match &self {
            Self::NoSuchFunction => (404, "no-such-function", "there is no such function"),
            Self::TooLarge => (413, "too-large", "the request's body is over the limit"),
            Self::Busy => (429, "busy", "the function's queue is full"),
            Self::Failed(_) => (502, "failed", "the function failed before it had answered"),
            Self::NotStarted(_) => (
                503,
                "not-started",
                "no instance of the function could start",
            ),
            Self::TooSlow => (504, "timeout", "the function did not answer in time"),
        };
        let mut response = text(format!("{message}\n"), "text/plain");
        *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        let headers = response.headers_mut();
        headers.insert(ERROR_HEADER, HeaderValue::from_static(word));
        if matches!(self, Self::Busy | Self::NotStarted(_)) {
            headers.insert(RETRY_AFTER, 1.into());
        }
        response
    }
}

pub fn text(content: String, kind: &'static str) -> Response<Body> {
    let mut response = Response::new(content.into());
    let kind = HeaderValue::from_static(kind);
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}
