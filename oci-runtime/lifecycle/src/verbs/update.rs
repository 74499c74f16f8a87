use std::io::Read;
use std::time::{Duration, Instant};

use oci_spec::runtime::LinuxResources;
use runxc_protocol::Request;
use serde_json::Value;

use crate::cgroup::HostLimits;
use crate::config::{self, Limits, Shape};
use crate::error::{Error, Result};
use crate::monitor::TIME_LIMIT;
use crate::store::Lock;
use crate::{Container, Status};

const NAME: &str = "the resources";
/// How long a guest gets to hand memory back, before the host's limit falls regardless.
const SHRINK_LIMIT: Duration = Duration::from_secs(90);

/// Reads the JSON that [`Container::update`] takes, within the limit for configuration files.
pub fn read_resources(source: impl Read) -> Result<Value> {
    config::parse(&config::read_from(source, NAME)?, NAME)
}

impl Container {
    /// Changes the limits that `resources`, in the form of `linux.resources`, names. The VM follows
    /// them if it was started with a ceiling. A limit above what it can have is refused.
    pub fn update(&mut self, resources: &Value) -> Result<()> {
        let live = [Status::Created, Status::Running, Status::Paused];
        let lock = self.lock_for("update", &live)?;
        self.require_settled()?;
        let parsed = config::parse(resources.to_string().as_bytes(), NAME)?;
        let (limits, old) = (Limits::parse(&parsed)?, self.vm()?.shape.clone());
        let is_elastic = old.ceiling.is_some() && self.neighbours()?.is_empty();
        let most = if is_elastic { old.largest() } else { old.size };
        if let Some((what, reason)) = most.shortfall(&limits) {
            let advice = "io.runxc.max-memory and io.runxc.max-cpus let it grow";
            return Err(Error::refused(what, format!("{reason}; {advice}")));
        }
        let mut new = old.clone();
        if is_elastic {
            new.size = old.size.changed_by(&limits, most);
        }
        let request = Request::Update {
            id: self.guest_name(),
            resources: new.guest_limits(&limits),
        };
        // The guest must never believe that it has more than the host will give.
        let shrinks = new.size.capacity < old.size.capacity;
        self.limit_host(&parsed, &limits, if shrinks { &old } else { &new })?;
        self.while_thawed_under(&lock, || {
            self.ask(&request, TIME_LIMIT)?;
            if shrinks {
                self.wait_for_memory(new.host_memory())?;
                self.limit_host(&parsed, &limits, &new)?;
            }
            Ok(())
        })?;
        self.record_update(resources, new, &lock)
    }

    /// Applies to the host what `update` changed before the container was saved or moved.
    pub(super) fn repeat_updates(&self) -> Result<()> {
        if self.record.updates.is_null() {
            return Ok(());
        }
        let parsed = config::parse(self.record.updates.to_string().as_bytes(), NAME)?;
        self.limit_host(&parsed, &Limits::parse(&parsed)?, &self.vm()?.shape)
    }

    fn limit_host(&self, resources: &LinuxResources, limits: &Limits, vm: &Shape) -> Result<()> {
        self.record.cgroup.update(&HostLimits {
            resources,
            limits,
            memory: limits.memory.map(|_| vm.host_memory()),
        })
    }

    /// The guest reports free memory some seconds after it has freed it.
    fn wait_for_memory(&self, limit: u64) -> Result<()> {
        let start = Instant::now();
        while self.record.cgroup.anonymous_memory() > limit / 8 * 7
            && start.elapsed() < SHRINK_LIMIT
        {
            self.ask(&Request::Compact, TIME_LIMIT)?;
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }

    fn record_update(&mut self, resources: &Value, shape: Shape, lock: &Lock) -> Result<()> {
        merge(&mut self.record.updates, resources);
        if let Some(vm) = &mut self.record.vm {
            vm.shape = shape;
        }
        self.folder.save(&self.record, lock)
    }
}

/// Null and 0 both mean "as it is".
fn merge(all: &mut Value, change: &Value) {
    match change {
        Value::Object(fields) if all.is_object() || all.is_null() => {
            for (key, field) in fields {
                let mut merged = all.get(key).cloned().unwrap_or_default();
                merge(&mut merged, field);
                if !merged.is_null() {
                    all[key] = merged;
                }
            }
        }
        _ if change.is_null() || *change == 0 => {}
        _ => *all = change.clone(),
    }
}

#[test]
fn later_updates_replace_only_what_they_name() {
    use serde_json::json;

    let mut all = Value::Null;
    merge(
        &mut all,
        &json!({"memory": {"limit": 5}, "cpu": {"quota": 7}}),
    );
    merge(
        &mut all,
        &json!({"memory": {"limit": -1}, "cpu": {"quota": null}, "pids": {"limit": 0}}),
    );
    assert_eq!(all, json!({"memory": {"limit": -1}, "cpu": {"quota": 7}}));
}
