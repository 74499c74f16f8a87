//! The TOML file. Each mistake in it is reported with its line.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU8, NonZeroU16};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hyper::http::uri::PathAndQuery;
use serde::Deserialize;
use toml::Spanned;

const VERSION: i64 = 1;
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);
/// The host answers these paths itself.
pub const METRICS: &str = "metrics";
pub const HEALTH: &str = "healthz";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Version,
    pub listen: Option<SocketAddr>,
    pub metrics_listen: Option<SocketAddr>,
    pub network: Option<Spanned<Network>>,
    pub functions: BTreeMap<Name, Spanned<Function>>,
    #[serde(skip)]
    source: (PathBuf, Vec<u8>),
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub bridge: String,
    pub first: Ipv4Addr,
    pub last: Ipv4Addr,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Function {
    pub bundle: Option<PathBuf>,
    pub rootfs: Option<PathBuf>,
    pub command: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// Read-only, by their place in the container.
    pub volumes: BTreeMap<String, PathBuf>,
    pub memory: Option<Size>,
    pub cpus: Option<NonZeroU8>,
    pub scratch: Size,
    pub port: NonZeroU16,
    pub ready: Option<Route>,
    pub warm_up: NonZeroU16,
    pub start_timeout: Time,
    pub fresh: bool,
    pub concurrency: NonZeroU16,
    pub max_instances: NonZeroU16,
    pub queue: u32,
    pub max_body: Size,
    pub timeout: Time,
    pub idle: Time,
}

impl Default for Function {
    fn default() -> Self {
        let count = |number| NonZeroU16::new(number).unwrap_or(NonZeroU16::MIN);
        let seconds = |number| Time(Duration::from_secs(number));
        Self {
            bundle: None,
            rootfs: None,
            command: None,
            env: BTreeMap::new(),
            cwd: None,
            uid: None,
            gid: None,
            volumes: BTreeMap::new(),
            memory: None,
            cpus: None,
            scratch: Size(64 << 20),
            port: count(8080),
            ready: None,
            warm_up: count(1),
            start_timeout: seconds(120),
            fresh: false,
            concurrency: count(1),
            max_instances: count(16),
            queue: 128,
            max_body: Size(8 << 20),
            timeout: seconds(30),
            idle: seconds(60),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let what = || format!("cannot read {}", path.display());
        let bytes = std::fs::read(path).with_context(what)?;
        Self::parse(bytes, path)
    }

    fn parse(bytes: Vec<u8>, path: &Path) -> Result<Self> {
        let source = (path.to_owned(), bytes);
        let invalid = |offset, problem: &str| anyhow!("{}: {problem}", place(&source, offset));
        let text = str::from_utf8(&source.1)
            .map_err(|error| invalid(error.valid_up_to(), "it is not UTF-8"))?;
        let mut config: Self = toml::from_str(text)
            .map_err(|error| invalid(error.span().map_or(0, |span| span.start), error.message()))?;
        ensure!(
            !config.functions.is_empty(),
            "{} has no [functions.NAME]",
            path.display()
        );
        let dir = std::path::absolute(path)?.with_file_name("");
        for function in config.functions.values_mut() {
            let start = function.span().start;
            let settled = function.get_mut().settle(&dir);
            settled.map_err(|error| invalid(start, &error.to_string()))?;
        }
        Ok(Self { source, ..config })
    }

    pub fn place_of(&self, offset: usize) -> String {
        place(&self.source, offset)
    }
}

fn place((path, bytes): &(PathBuf, Vec<u8>), offset: usize) -> String {
    let before = bytes.iter().take(offset);
    let line = 1 + before.filter(|&&byte| byte == b'\n').count();
    format!("{}, line {line}", path.display())
}

impl Function {
    /// Checks the keys against each other, and takes relative paths from `dir`.
    fn settle(&mut self, dir: &Path) -> Result<()> {
        ensure!(
            self.bundle.is_some() != self.rootfs.is_some(),
            "a function needs either `bundle` or `rootfs`"
        );
        ensure!(
            self.bundle.is_some() || self.command.is_some(),
            "a function with `rootfs` needs a `command`"
        );
        ensure!(
            !self.fresh || self.concurrency.get() == 1,
            "a `fresh` clone serves one request, so `concurrency` must be 1"
        );
        ensure!(self.scratch.0 >= 1 << 20, "`scratch` must be at least 1m");
        let paths = self.bundle.iter_mut().chain(&mut self.rootfs);
        for path in paths.chain(self.volumes.values_mut()) {
            *path = dir.join(&path);
        }
        Ok(())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "i64")]
struct Version;

impl TryFrom<i64> for Version {
    type Error = String;

    fn try_from(found: i64) -> Result<Self, String> {
        let refusal = || format!("this runxc-fn reads version {VERSION}, not {found}");
        (found == VERSION).then_some(Self).ok_or_else(refusal)
    }
}

/// Defines a value that is written as a string.
macro_rules! from_text {
    ($(#[$attribute:meta])* $name:ident($inner:ty), $expected:literal, $parse:expr) => {
        #[derive(Clone, Debug, Deserialize)]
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
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    Name(String),
    "a name of 1 to 40 letters, digits, `-` and `_`, other than metrics and healthz",
    |text| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let fits = (1..=40).contains(&text.len()) && text.chars().all(is_plain);
        (fits && ![METRICS, HEALTH].contains(&text)).then(|| text.to_owned())
    }
);

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"version = 1
listen = "0.0.0.0:80"
[functions.hello]
rootfs = "root"
command = ["httpd"]
timeout = "1m 30s"
max_body = "1k"
concurrency = 4
ready = "/up"
"#;

    fn parse(text: &str) -> Result<Config> {
        Config::parse(text.into(), Path::new("/etc/fn.toml"))
    }

    #[test]
    fn version_1_is_read_also_as_windows_saves_it() {
        let windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        for text in [VERSION_1, &windows] {
            let config = parse(text).unwrap();
            let hello = config.functions[&Name("hello".into())].get_ref();
            assert_eq!(hello.rootfs.as_deref(), Some(Path::new("/etc/root")));
            assert_eq!((hello.timeout.0.as_secs(), hello.max_body.0), (90, 1024));
            assert_eq!((hello.concurrency.get(), hello.port.get()), (4, 8080));
        }
    }

    #[test]
    fn each_mistake_has_its_line() {
        for (old, new, line, cause) in [
            ("version = 1", "version = 2", 1, "reads version 1"),
            ("0.0.0.0:80", "everywhere", 2, "address"),
            ("hello", "metrics", 3, "other than metrics"),
            ("hello", "\"a/b\"", 3, "is not a name"),
            ("rootfs = \"root\"", "", 3, "either `bundle` or `rootfs`"),
            ("command = [\"httpd\"]", "", 3, "needs a `command`"),
            ("ready = \"/up\"", "fresh = true", 3, "must be 1"),
            ("[\"httpd\"]", "\"httpd\"", 5, "expected a sequence"),
            ("timeout", "timeuot", 6, "unknown field `timeuot`"),
            ("1m 30s", "soon", 6, "is not a time"),
            ("1m 30s", "9999999years", 6, "at most a year"),
            ("\"1k\"", "\"1k", 7, "string"),
            ("1k", "-1k", 7, "is not a size"),
            ("= 4", "= 0", 8, "nonzero"),
            ("/up", "up", 9, "is not a path"),
        ] {
            let error = parse(&VERSION_1.replace(old, new)).unwrap_err().to_string();
            let place = format!("/etc/fn.toml, line {line}: ");
            assert!(
                error.starts_with(&place) && error.contains(cause),
                "{error}"
            );
        }
        assert!(parse("").unwrap_err().to_string().contains("has no"));
    }

    #[test]
    fn fuzz_functions_toml() {
        runxc_fuzz::run(3000, |rng| {
            let text = runxc_fuzz::mutate_text(rng, VERSION_1);
            if let Err(error) = Config::parse(text, Path::new("/etc/fn.toml")) {
                assert!(error.to_string().starts_with("/etc/fn.toml"), "{error}");
            }
        });
    }
}
