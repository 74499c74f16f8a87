//! Describes sandboxes, one or a page at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::response::{AppendHeaders, IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::timestamp;
use crate::http::{ApiError, ApiResult};
use crate::sandboxes::Sandboxes;
use crate::sandboxes::record::Record;
use crate::sandboxes::sandbox::Sandbox;
use crate::support::lock;

/// The SDKs choose their requests by the version of E2B's daemon.
const ENVD_VERSION: &str = "0.6.4";
const PAGE: usize = 100;

/// One that sleeps counts as running.
fn state_of(record: &Record) -> &'static str {
    if record.is_paused {
        "paused"
    } else {
        "running"
    }
}

/// With its tokens.
pub fn describe(sandbox: &Sandbox) -> Value {
    let (mut value, record) = (summarise(sandbox), lock(&sandbox.record));
    let is_public = record.is_public_under(&sandbox.host.limits);
    value["envdAccessToken"] = json!(record.token);
    value["trafficAccessToken"] = json!((!is_public).then_some(&record.traffic_token));
    value["allowInternetAccess"] = json!(record.rules.allows_internet);
    value["network"] = json!({"allowOut": record.rules.allowed, "denyOut": record.rules.denied, "allowPublicTraffic": is_public});
    let action = if record.pauses_at_end {
        "pause"
    } else {
        "kill"
    };
    value["lifecycle"] = json!({"onTimeout": action, "autoResume": record.resumes_on_request});
    value
}

fn summarise(sandbox: &Sandbox) -> Value {
    let (is_awake, record) = (sandbox.vm().is_some(), lock(&sandbox.record));
    json!({
        "sandboxID": sandbox.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "runxc",
        "envdVersion": ENVD_VERSION,
        "state": state_of(&record),
        "asleep": !is_awake && !record.is_paused,
        "startedAt": timestamp(record.started),
        "endAt": timestamp(record.end),
        "expiresAt": record.deadline().filter(|_| record.is_paused).map(timestamp),
        "pausedRetentionSeconds": record.retention.map(|time| time.as_secs()),
        "cpuCount": record.cpus,
        "memoryMB": record.memory >> 20,
        "diskSizeMB": record.scratch >> 20,
        "metadata": record.metadata,
    })
}

#[derive(Default)]
struct Filter {
    states: Vec<String>,
    metadata: BTreeMap<String, String>,
    template: Option<String>,
    after: Option<SystemTime>,
    is_ascending: bool,
    limit: Option<usize>,
    /// The place of the last one on the page before.
    last: Option<String>,
}

impl Filter {
    fn parse(query: &str) -> ApiResult<Self> {
        let (mut filter, decode) = (Self::default(), |text: &str| {
            percent_decode_str(text).decode_utf8_lossy().into_owned()
        });
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let invalid =
                || ApiError::invalid(format_args!("{value:?} is not a value for {name:?}"));
            match &*name {
                "state" => filter.states.extend(value.split(',').map(Into::into)),
                // The SDKs encode each part once more.
                "metadata" => filter.metadata.extend(
                    form_urlencoded::parse(value.as_bytes()).map(|(k, v)| (decode(&k), decode(&v))),
                ),
                "template" => filter.template = Some(value.into()),
                "startedAfter" => {
                    filter.after = Some(
                        chrono::DateTime::parse_from_rfc3339(&value)
                            .map_err(|_| invalid())?
                            .into(),
                    )
                }
                "order" => filter.is_ascending = value == "asc",
                "limit" => {
                    filter.limit = Some(
                        value
                            .parse()
                            .ok()
                            .filter(|&it| it > 0)
                            .ok_or_else(invalid)?,
                    )
                }
                "nextToken" => filter.last = Some(value.into()),
                _ => return Err(ApiError::unsupported(format_args!("listing by {name:?}"))),
            }
        }
        Ok(filter)
    }

    /// A text that sorts as the list does.
    fn place_of(&self, sandbox: &Sandbox) -> Option<String> {
        let record = lock(&sandbox.record);
        let is_wanted = (self.states.is_empty()
            || self.states.iter().any(|it| it == state_of(&record)))
            && (self.metadata.iter()).all(|(key, value)| record.metadata.get(key) == Some(value))
            && self
                .template
                .as_ref()
                .is_none_or(|it| *it == record.template)
            && self.after.is_none_or(|it| it <= record.started);
        let nanos = record.started.duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64;
        let place = format!(
            "{:016x}{}",
            if self.is_ascending { nanos } else { !nanos },
            sandbox.id
        );
        (is_wanted && self.last.as_ref().is_none_or(|last| *last < place)).then_some(place)
    }
}

pub async fn list(all: State<Arc<Sandboxes>>, RawQuery(query): RawQuery) -> ApiResult<Response> {
    let filter = Filter::parse(&query.unwrap_or_default())?;
    let found = BTreeMap::from_iter(
        all.list()
            .into_iter()
            .filter_map(|it| Some((filter.place_of(&it)?, it))),
    );
    let page = Vec::from_iter(
        found
            .iter()
            .take(filter.limit.map_or(PAGE, |limit| limit.min(PAGE))),
    );
    let next = page
        .last()
        .filter(|_| page.len() < found.len())
        .map(|(place, _)| ("x-next-token", place.as_str()));
    let page = Vec::from_iter(page.iter().map(|(_, sandbox)| summarise(sandbox)));
    Ok((AppendHeaders(next), Json(page)).into_response())
}
