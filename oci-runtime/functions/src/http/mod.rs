//! What the listeners have in common.

mod error;
mod key;
mod listener;
pub mod proxy;
pub mod upstream;

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{self, CryptoProvider};

pub use self::error::{ApiError, ApiResult, parse_json};
pub use self::key::{Key, is_same_secret};
pub use self::listener::{Listener, Servers};

#[expect(deprecated, reason = "its successor takes minutes to compile")]
pub fn crypto() -> Arc<CryptoProvider> {
    crypto::ring::default_provider().into()
}
