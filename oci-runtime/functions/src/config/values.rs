//! The values that the file has as strings.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use hyper::http::uri::PathAndQuery;
use serde::Deserialize;

const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);
/// The host answers these paths itself.
pub const METRICS: &str = "metrics";
pub const HEALTH: &str = "healthz";

/// Defines a value that is written as a string.
macro_rules! from_text {
    ($(#[$attribute:meta])* $name:ident($inner:ty), $expected:literal, $parse:expr) => {
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        $(#[$attribute])*
        #[serde(try_from = "String")]
        pub struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                let parse: fn(&str) -> Option<$inner> = $parse;
                let refusal = || format!("{text:?} is not {}", $expected);
                parse(&text).map(Self).ok_or_else(refusal)
            }
        }
    };
}

from_text!(Size(u64), "a size such as \"64m\"", |text| {
    runxc_lifecycle::parse_size(text).filter(|&size| size < 1 << 50)
});
from_text!(
    Time(Duration),
    "a time such as \"30s\", of at most a year",
    |text| humantime::parse_duration(text)
        .ok()
        .filter(|&time| time <= MAX_TIME)
);
from_text!(Route(PathAndQuery), "a path such as \"/ready\"", |text| {
    text.parse().ok().filter(|_| text.starts_with('/'))
});
from_text!(
    #[derive(Eq, PartialOrd, Ord)]
    Name(String),
    "a name of 1 to 40 letters, digits, `-` and `_`, other than metrics and healthz",
    |text| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let fits = (1..=40).contains(&text.len()) && text.chars().all(is_plain);
        (fits && ![METRICS, HEALTH].contains(&text)).then(|| text.to_owned())
    }
);

impl Time {
    pub fn seconds(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse() {
            Ok(address) => Ok(Self::Tcp(address)),
            Err(_) if text.contains('/') => Ok(Self::Unix(text.into())),
            Err(_) => Err(format!(
                "{text:?} is neither an address such as \"127.0.0.1:3000\" nor a socket's path such as \"./api.sock\""
            )),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}
