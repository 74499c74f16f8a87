//! The bodies of the control routes. What runxc-fn cannot do is refused, not ignored.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde_json::Value;

use crate::config::{Destination, Limits, Template};
use crate::http::{ApiError, ApiResult};
use crate::sandboxes::egress::Rules;
use crate::sandboxes::record::Record;

const DEFAULT_TIMEOUT: u32 = 300;
const MAX_RULES: usize = 1024;

type Rest = BTreeMap<String, Value>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    timeout: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<Destination>>,
    deny_out: Option<Vec<Destination>>,
    allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

/// The fields of the other requests about one sandbox.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Change {
    #[serde(alias = "duration")]
    pub timeout: Option<u32>,
    pub count: Option<u32>,
    pub paused_retention_seconds: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

/// `harmless` are those that ask for what always holds.
fn refuse_any(rest: &Rest, harmless: &[&str]) -> ApiResult<()> {
    let is_empty =
        |value: &Value| matches!(value.to_string().as_str(), "null" | "false" | "[]" | "{}");
    let asked = rest
        .iter()
        .find(|(name, value)| !is_empty(value) && !harmless.contains(&name.as_str()));
    match asked.map(|(name, _)| name.as_str()) {
        Some(name @ ("cpuCount" | "memoryMB")) => Err(ApiError::unsupported(format_args!(
            "`{name}`; the template sets it"
        ))),
        Some(name) => Err(ApiError::unsupported(format_args!("{name:?}"))),
        None => Ok(()),
    }
}

fn require_memory(memory: Option<bool>) -> ApiResult<()> {
    let refusal = || ApiError::unsupported("keeping a sandbox's files without its memory");
    memory.unwrap_or(true).then_some(()).ok_or_else(refusal)
}

pub fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

pub fn timeout(asked: Option<u32>, limits: &Limits) -> ApiResult<Duration> {
    let most = limits.timeout.0;
    let timeout = asked.map_or(seconds(DEFAULT_TIMEOUT).min(most), seconds);
    let refusal = || {
        ApiError::invalid(format_args!(
            "the timeout is over `max_timeout`, which is {} s",
            most.as_secs()
        ))
    };
    (timeout <= most).then_some(timeout).ok_or_else(refusal)
}

impl Create {
    /// Its tokens have yet to be made.
    pub fn into_record(
        self,
        (template, base, keys): (&str, &str, &Template),
        limits: &Limits,
    ) -> ApiResult<Record> {
        refuse_any(&self.rest, &["secure"])?;
        require_memory(self.auto_pause_memory)?;
        let mut network = self.network.unwrap_or_default();
        network.allows_internet = self.allows_internet;
        let (timeout, started) = (timeout(self.timeout, limits)?, SystemTime::now());
        Ok(Record {
            template: template.into(),
            base: base.into(),
            memory: keys.memory.0,
            cpus: keys.cpus.get(),
            scratch: keys.scratch.0,
            metadata: self.metadata.unwrap_or_default(),
            env: self.env_vars.unwrap_or_default(),
            has_public_ports: network.allow_public_traffic.unwrap_or(true),
            rules: network.into_rules()?,
            pauses_at_end: self.auto_pause.unwrap_or(false),
            resumes_on_request: self.auto_resume.is_some_and(|it| it.enabled),
            retention: self.paused_retention_seconds.map(seconds),
            token: String::new(),
            traffic_token: String::new(),
            idempotency_key: None,
            end: started + timeout,
            is_paused: false,
            last_pause: None,
            timeout,
            started,
        })
    }
}

impl Network {
    pub fn into_rules(self) -> ApiResult<Rules> {
        refuse_any(&self.rest, &["exposeLocalhostPorts"])?;
        let (allowed, denied) = (
            self.allow_out.unwrap_or_default(),
            self.deny_out.unwrap_or_default(),
        );
        if denied.iter().any(|it| matches!(it, Destination::Domain(_))) {
            return Err(ApiError::invalid(
                "denyOut takes no domain, since its address would still be open",
            ));
        }
        if allowed.len() + denied.len() > MAX_RULES {
            return Err(ApiError::too_large(format_args!(
                "a sandbox has at most {MAX_RULES} rules"
            )));
        }
        Ok(Rules {
            allows_internet: self.allows_internet,
            allowed,
            denied,
        })
    }
}

impl Change {
    pub fn check(self) -> ApiResult<Self> {
        refuse_any(&self.rest, &["requireHealthyGuest"])?;
        require_memory(self.memory).map(|()| self)
    }
}
