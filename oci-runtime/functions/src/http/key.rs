//! An API's key.

use std::fs;
use std::future::ready;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;
use hyper::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::{ApiError, ApiResult};
use crate::support::{random_name, say};

#[derive(Clone)]
pub struct Key(pub String);

pub fn is_same_secret(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}

impl Key {
    pub const HEADER: &str = "x-api-key";

    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let text = fs::read_to_string(path)?;
            let key = text.trim_start_matches('\u{feff}').trim();
            let is_key = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
            ensure!(is_key, "it must be one word of printable ASCII");
            Ok(Self(key.into()))
        };
        read().with_context(|| format!("cannot read the API key in {}", path.display()))
    }

    /// A file that is missing is made, with a key of the form that E2B's SDKs expect.
    pub fn read_or_make(path: &Path) -> Result<Self> {
        let make = || {
            let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
            writeln!(file, "e2b_{}", random_name::<20>()?)?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist_noclobber(path)?)
        };
        if !path.exists() {
            make().with_context(|| format!("cannot make {}", path.display()))?;
            say(format_args!("made an API key in {}", path.display()));
        }
        Self::read(path)
    }

    /// The same routes, for those who have the key.
    pub fn guard(self, routes: Router) -> Router {
        routes.layer(map_request(move |request: Request| {
            ready(self.check(request.headers()).map(|()| request))
        }))
    }

    fn check(&self, headers: &HeaderMap) -> ApiResult<()> {
        match headers.get(Self::HEADER) {
            Some(given) if is_same_secret(given.as_bytes(), &self.0) => Ok(()),
            _ => Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "the header X-API-Key is missing or wrong",
            )),
        }
    }
}

#[test]
fn a_key_is_read_as_an_editor_saves_it_and_is_never_empty() {
    let dir = tempfile::tempdir().unwrap();
    let read = |text: &str| {
        fs::write(dir.path().join("key"), text).unwrap();
        Key::read_or_make(&dir.path().join("key"))
            .ok()
            .map(|key| key.0)
    };
    assert_eq!(read("\u{feff}secret\r\n").as_deref(), Some("secret"));
    assert_eq!([read("\n"), read("two\nlines")], [None, None]);
    let made = [(); 2].map(|()| Key::read_or_make(&dir.path().join("new")).unwrap().0);
    assert!(made[0] == made[1] && made[0].len() == 44);
}
