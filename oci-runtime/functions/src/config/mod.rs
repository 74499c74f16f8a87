//! The TOML file. Each mistake in it is reported with its line.

mod egress;
mod function;
mod sandboxes;
mod values;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use toml::Spanned;

pub use self::egress::{Destination, Egress};
pub use self::function::Function;
pub use self::sandboxes::{Limits, Sandboxes, Template};
pub use self::values::*;

const VERSION: i64 = 1;
const STATE_ROOT: &str = "/var/lib/runxc-fn";
const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);
const DEFAULT_MAX_IMAGE: u64 = 32 << 30;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Version,
    listen: Option<SocketAddr>,
    pub tls: Option<Tls>,
    pub metrics_listen: Option<SocketAddr>,
    pub network: Option<Spanned<Network>>,
    pub functions: BTreeMap<Name, Spanned<Function>>,
    admin: Option<Api>,
    pub sandboxes: Option<Sandboxes>,
    state: Option<PathBuf>,
    max_image: Option<Size>,
    #[serde(skip)]
    source: (PathBuf, Vec<u8>),
    /// The file's own absolute path.
    #[serde(skip)]
    path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// How an API is reached.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Api {
    listen: Option<Address>,
    api_key_file: Option<PathBuf>,
    tls: Option<Tls>,
}

/// The same, with the defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub listen: Address,
    pub api_key_file: PathBuf,
    pub tls: Option<Tls>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub bridge: String,
    pub first: Ipv4Addr,
    pub last: Ipv4Addr,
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
            !config.functions.is_empty() || config.admin.is_some() || config.sandboxes.is_some(),
            "{} has no [functions.NAME], [admin] or [sandboxes]",
            path.display()
        );
        config.path = std::path::absolute(path)?;
        let dir = config.directory();
        for function in config.functions.values_mut() {
            let start = function.span().start;
            let settled = function.get_mut().settle(&dir);
            settled.map_err(|error| invalid(start, &error.to_string()))?;
        }
        for template in config
            .sandboxes
            .iter_mut()
            .flat_map(|it| it.templates.values_mut())
        {
            let start = template.span().start;
            let settled = template.get_mut().settle(&dir);
            settled.map_err(|error| invalid(start, &error.to_string()))?;
        }
        config.tls = config.tls.map(|tls| tls.within(&dir));
        Ok(Self { source, ..config })
    }

    /// From which relative paths start.
    pub fn directory(&self) -> PathBuf {
        self.path.with_file_name("")
    }

    /// `None` for a file that has only the first release's keys, which then stores nothing.
    pub fn state(&self) -> Option<PathBuf> {
        let has_image = self
            .functions
            .values()
            .any(|it| it.get_ref().image.is_some());
        let is_needed = has_image || self.admin.is_some() || self.sandboxes.is_some();
        (is_needed || self.state.is_some()).then(|| self.state_or_default())
    }

    /// By default each file has its own, however its directory was spelled.
    fn state_or_default(&self) -> PathBuf {
        if let Some(state) = &self.state {
            return self.directory().join(state);
        }
        let dir = self.directory().canonicalize().unwrap_or(self.directory());
        let path = dir.join(self.path.file_name().unwrap_or_default());
        let digest = Sha256::digest(path.as_os_str().as_encoded_bytes());
        Path::new(STATE_ROOT).join(hex::encode(&digest[..6]))
    }

    pub fn max_image(&self) -> u64 {
        (self.max_image.as_ref()).map_or(DEFAULT_MAX_IMAGE, |size| size.0)
    }

    /// Where functions are served. `None` for a file that has only sandboxes.
    pub fn listen(&self) -> Option<SocketAddr> {
        let is_needed = !self.functions.is_empty() || self.admin.is_some();
        self.listen.or(is_needed.then_some(DEFAULT_ADDRESS))
    }

    /// Whether it is meant to run without any function.
    pub fn awaits_deployments(&self) -> bool {
        self.admin.is_some()
    }

    /// The admin API is always here, wherever else it listens.
    pub fn admin_socket(&self) -> Option<Address> {
        Some(Address::Unix(
            self.listen().and(self.state())?.join("admin.sock"),
        ))
    }

    pub fn admin_api(&self) -> Option<Endpoint> {
        let socket = self.admin_socket()?;
        Some(self.endpoint(self.admin.clone().unwrap_or_default(), socket, "admin.key"))
    }

    pub fn sandbox_api(&self) -> Option<Endpoint> {
        let address = Address::Tcp((Ipv4Addr::LOCALHOST, 3000).into());
        Some(self.endpoint(self.sandboxes.as_ref()?.api(), address, "sandboxes.key"))
    }

    fn endpoint(&self, api: Api, address: Address, key: &str) -> Endpoint {
        let (dir, default_key) = (self.directory(), self.state_or_default().join(key));
        Endpoint {
            listen: match api.listen.unwrap_or(address) {
                Address::Unix(path) => Address::Unix(dir.join(path)),
                address => address,
            },
            api_key_file: dir.join(api.api_key_file.unwrap_or(default_key)),
            tls: api.tls.map(|tls| tls.within(&dir)),
        }
    }

    /// Whether a reload could make one of the other.
    pub fn has_same_settings(&self, other: &Self) -> bool {
        let settings = |it: &Self| {
            let limits = it.sandboxes.as_ref().map(Sandboxes::limits);
            let apis = (it.admin_api(), it.sandbox_api(), it.tls.clone());
            (
                it.listen(),
                it.metrics_listen,
                it.state(),
                it.max_image(),
                apis,
                limits,
            )
        };
        settings(self) == settings(other) && self.network == other.network
    }

    pub fn place_of(&self, offset: usize) -> String {
        place(&self.source, offset)
    }
}

impl Tls {
    fn within(self, dir: &Path) -> Self {
        Self {
            certificate: dir.join(self.certificate),
            key: dir.join(self.key),
        }
    }
}

fn place((path, bytes): &(PathBuf, Vec<u8>), offset: usize) -> String {
    let before = bytes.iter().take(offset);
    let line = 1 + before.filter(|&&byte| byte == b'\n').count();
    format!("{}, line {line}", path.display())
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

    const SANDBOXES: &str = "[sandboxes]
api_key_file = 'key'
[sandboxes.templates.base]
image = 'python:3'
egress = ['*.pypi.org', '10.0.0.0/8']
";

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
            assert_eq!((hello.concurrency.get(), hello.port()), (4, 8080));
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
    fn a_version_1_file_stores_nothing_and_one_with_sandboxes_serves_no_functions() {
        let old = parse(VERSION_1).unwrap();
        assert_eq!((old.state(), old.admin_api()), (None, None));
        let new = parse(SANDBOXES).unwrap();
        assert_eq!((new.listen(), new.admin_api()), (None, None));
        assert!(new.state().unwrap().starts_with(STATE_ROOT));
        let api = new.sandbox_api().unwrap();
        assert_eq!(api.listen.to_string(), "127.0.0.1:3000");
        assert_eq!(api.api_key_file, Path::new("/etc/key"));
        for (old, new, line, cause) in [
            ("api_key_file", "listen", 2, "neither an address"),
            ("image = 'python:3'", "", 3, "either `rootfs` or `image`"),
            ("python:3", "Python 3", 4, "names no image"),
            ("*.pypi.org", "https://pypi.org", 5, "is not a domain"),
            (
                "['*.pypi.org', '10.0.0.0/8']",
                "'on'",
                5,
                "\"off\", \"open\" or a list",
            ),
        ] {
            let error = parse(&SANDBOXES.replace(old, new)).unwrap_err().to_string();
            assert!(
                error.contains(&format!("line {line}: ")) && error.contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn fuzz_functions_toml() {
        runxc_fuzz::run(3000, |rng| {
            let text = runxc_fuzz::mutate_text(rng, &[VERSION_1, SANDBOXES].concat());
            if let Err(error) = Config::parse(text, Path::new("/etc/fn.toml")) {
                assert!(error.to_string().starts_with("/etc/fn.toml"), "{error}");
            }
        });
    }
}
