//! What Prometheus reads.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Label = (&'static str, String);
type Times = Family<[Label; 1], Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Family<[Label; 2], Counter>,
    response_times: Times,
    start_times: Times,
    instances: Family<[Label; 1], Gauge>,
    queued: Family<[Label; 1], Gauge>,
    crashes: Family<[Label; 1], Counter>,
}

/// Those of one function.
pub struct Counters {
    label: Label,
    requests: Family<[Label; 2], Counter>,
    pub response_time: Histogram,
    pub start_time: Histogram,
    pub instances: Gauge,
    pub queued: Gauge,
    pub crashes: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let times =
            || Times::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 16)));
        let mut all = Self {
            registry: Registry::with_prefix("runxc_fn"),
            requests: Family::default(),
            response_times: times(),
            start_times: times(),
            instances: Family::default(),
            queued: Family::default(),
            crashes: Family::default(),
        };
        macro_rules! register {
            ($($field:ident, $name:literal, $help:literal;)+) => {
                $(all.registry.register($name, $help, all.$field.clone());)+
            };
        }
        register! {
            requests, "requests", "Requests answered, by status";
            response_times, "response_seconds", "Time until the answer began";
            start_times, "clone_start_seconds", "Time to start a clone";
            instances, "instances", "Clones that exist";
            queued, "queued", "Requests that wait for a clone";
            crashes, "crashes", "Clones that ended by themselves";
        }
        all
    }
}

impl Metrics {
    pub fn add(&mut self, function: &str) -> Counters {
        let label = ("function", function.to_owned());
        let labels = [label.clone()];
        Counters {
            label,
            requests: self.requests.clone(),
            response_time: self.response_times.get_or_create(&labels).clone(),
            start_time: self.start_times.get_or_create(&labels).clone(),
            instances: self.instances.get_or_create(&labels).clone(),
            queued: self.queued.get_or_create(&labels).clone(),
            crashes: self.crashes.get_or_create(&labels).clone(),
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

impl Counters {
    pub fn count(&self, status: u16) {
        let labels = [self.label.clone(), ("code", status.to_string())];
        self.requests.get_or_create(&labels).inc();
    }
}

/// Adds one to a gauge for as long as it lives.
pub struct Counted(Gauge);

impl Counted {
    /// Also returns how many there were before.
    pub fn new(gauge: &Gauge) -> (Self, i64) {
        (Self(gauge.clone()), gauge.inc())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
