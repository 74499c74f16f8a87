//! What is known of a sandbox beside its memory.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::egress::{Learned, Rules};
use crate::config::Limits;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub template: String,
    /// Its ID among the stored templates.
    pub base: String,
    pub memory: u64,
    pub cpus: u8,
    pub scratch: u64,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub rules: Rules,
    pub has_public_ports: bool,
    pub pauses_at_end: bool,
    pub resumes_on_request: bool,
    /// How long it is kept while it is paused.
    pub retention: Option<Duration>,
    /// What a request that resumes it gives it.
    pub timeout: Duration,
    pub token: String,
    pub traffic_token: String,
    pub idempotency_key: Option<String>,
    pub started: SystemTime,
    pub end: SystemTime,
    pub is_paused: bool,
    pub last_pause: Option<SystemTime>,
}

/// A sandbox in the state.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    #[serde(flatten)]
    pub record: Record,
    pub layers: Vec<String>,
    pub learned: Learned,
}

impl Record {
    /// When it is next to be paused or removed.
    pub fn deadline(&self) -> Option<SystemTime> {
        match self.is_paused {
            true => self.last_pause?.checked_add(self.retention?),
            false => Some(self.end),
        }
    }

    /// Whether its owner would rather have it back as it was last saved than lose it.
    pub fn is_persistent(&self) -> bool {
        self.pauses_at_end || self.last_pause.is_some()
    }

    /// Whether its ports need no token.
    pub fn is_public_under(&self, limits: &Limits) -> bool {
        self.has_public_ports && limits.public_ports
    }

    pub fn mark_paused(&mut self) {
        (self.is_paused, self.last_pause) = (true, Some(SystemTime::now()));
    }
}

#[test]
fn version_1_is_read() {
    let saved: Saved = serde_json::from_str(include_str!("record-1.json")).unwrap();
    let end = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_060);
    assert_eq!(
        (saved.record.deadline(), saved.layers.len()),
        (Some(end), 1)
    );
    assert_eq!(saved.learned.names_of([192, 0, 2, 1].into()).count(), 1);
}
