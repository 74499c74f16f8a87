use std::io::Read;

use runxc_error::{Result, Status};
use runxc_sandbox::Sandbox;
use runxc_spec::json;
use serde_json::Value;

use crate::container::Container;

const NAME: &str = "the resources";

/// Reads the JSON that [`Container::update`] takes, within the limit for configuration files.
pub fn read_resources(source: impl Read) -> Result<Value> {
    json::parse(&json::read_from(source, NAME)?, NAME)
}

impl Container {
    /// Changes the limits that `resources`, in the form of `linux.resources`, names. The VM follows
    /// them if it was started with a ceiling. A limit above what it can have is refused.
    pub fn update(&mut self, resources: &Value) -> Result<()> {
        let live = [Status::Created, Status::Running, Status::Paused];
        let lock = self.lock_for("update", &live)?;
        self.require_settled()?;
        let parsed = json::parse(resources.to_string().as_bytes(), NAME)?;
        let mut sandbox = self.sandbox()?;
        self.while_thawed_under(&lock, || sandbox.resize(&parsed))?;
        if crate::kubernetes::is_workload(&self.record.annotations) {
            sandbox.follow_cpu_sets(None)?;
        }
        merge(&mut self.record.updates, resources);
        if let Some(record) = &mut self.record.sandbox {
            record.resources = sandbox.resources().clone();
        }
        self.dir.save(&self.record, &lock)
    }

    /// Applies to the host what `update` changed before the container was saved or moved.
    pub(super) fn repeat_updates(&self, sandbox: &Sandbox) -> Result<()> {
        if self.record.updates.is_null() {
            return Ok(());
        }
        let parsed = json::parse(self.record.updates.to_string().as_bytes(), NAME)?;
        sandbox.repeat_resize(&self.record.cgroup, &parsed)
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
