//! How the admin and sandbox APIs refuse.

use std::fmt::{self, Display};

use axum::Json;
use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = format!("{message:#}");
        Self { status, message }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn too_many(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, message)
    }

    pub fn unsupported(what: impl Display) -> Self {
        let message = format!("runxc-fn does not support {what}");
        Self::new(StatusCode::NOT_IMPLEMENTED, message)
    }

    pub fn json(&self) -> Value {
        json!({"code": self.status.as_u16(), "message": self.message})
    }
}

impl Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        (error.downcast())
            .unwrap_or_else(|error| Self::new(StatusCode::INTERNAL_SERVER_ERROR, error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.json())).into_response()
    }
}

/// No body is as good as an empty object.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> ApiResult<T> {
    let parsed = serde_json::from_slice(if body.is_empty() { b"{}" } else { body });
    parsed.map_err(|error| ApiError::invalid(format_args!("the request is not valid: {error}")))
}
