//! Has systemd make the cgroup, as a transient scope.

use std::path::{Path, PathBuf};

use runxc_error::{Context, Error, Result};
use runxc_sys::privileges;
use rustbus::message_builder::MarshalledMessageBody as Arguments;
use rustbus::wire::errors::MarshalError;
use serde::{Deserialize, Serialize};

use super::{PATIENCE, UNIFIED, dbus, is_v2, membership_in, within};

type Pids = Vec<u32>;
rustbus::dbus_variant_sig!(Value, Text => String; Flag => bool; Number => u64; Processes => Pids);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    slice: String,
    unit: String,
    /// Whether it belongs to the user's own systemd.
    user: bool,
}

impl Scope {
    /// Reads `SLICE:PREFIX:NAME`.
    pub fn parse(path: Option<&Path>, id: &str) -> Result<Self> {
        let text = path.map_or(format!(":runxc:{id}"), |path| {
            path.to_string_lossy().into_owned()
        });
        let user = !privileges::is_host_root();
        let default_slice = if user { "user.slice" } else { "system.slice" };
        match text.split(':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] if !name.is_empty() && !text.contains('/') => Ok(Self {
                slice: if slice.is_empty() {
                    default_slice
                } else {
                    slice
                }
                .to_owned(),
                unit: format!("{prefix}-{name}.scope"),
                user,
            }),
            _ => Err(Error::invalid(
                "linux.cgroupsPath",
                format!("with systemd it has the form slice:prefix:name, unlike {text:?}"),
            )),
        }
    }

    /// Where it will be in the hierarchy. For a user, that is known only within the user's manager.
    pub fn path(&self) -> Option<PathBuf> {
        let manager = match self.user {
            true => user_manager(&std::fs::read_to_string("/proc/self/cgroup").ok()?)?,
            false => String::new(),
        };
        let slice = slice_path(self.slice.strip_suffix(".slice")?);
        Some(format!("{manager}{slice}/{}", self.unit).into())
    }

    /// Starts the scope around `pid`, and returns its path in the hierarchy.
    pub fn start(&self, pid: i32, limits: &[(&str, u64)]) -> Result<PathBuf> {
        let mut properties = vec![
            ("Slice", Value::Text(self.slice.clone())),
            ("PIDs", Value::Processes(vec![pid as u32])),
            ("Delegate", Value::Flag(true)),
            ("DefaultDependencies", Value::Flag(false)),
            ("CollectMode", Value::Text("inactive-or-failed".into())),
        ];
        properties.extend(numbers(limits));
        let other_units = Vec::<(&str, Vec<(&str, Value)>)>::new();
        self.call("StartTransientUnit", |more| {
            more.push_param3("fail", properties, other_units)
        })?;

        // The reply only says that the job is queued.
        let hierarchy = if is_v2() { UNIFIED } else { "name=systemd" };
        let mut path = None;
        within(PATIENCE, || {
            let text = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
            let current = membership_in(&text, hierarchy);
            path = current
                .filter(|path| path.ends_with(&self.unit))
                .map(Path::to_owned);
            path.is_some()
        });
        path.ok_or_else(|| Error::Failed(format!("systemd did not start {}", self.unit)))
    }

    pub fn set(&self, limits: &[(&str, u64)]) -> Result<()> {
        self.call("SetUnitProperties", |more| {
            more.push_param2(true, numbers(limits))
        })
    }

    /// Waits until the unit's name is free again. An empty scope goes by itself.
    pub fn stop(&self) {
        if self
            .call("StopUnit", |more| more.push_param("replace"))
            .is_ok()
        {
            within(PATIENCE, || self.call("GetUnit", |_| Ok(())).is_err());
        }
    }

    /// The unit's name is the first argument.
    fn call(
        &self,
        method: &str,
        add_more: impl FnOnce(&mut Arguments) -> std::result::Result<(), MarshalError>,
    ) -> Result<()> {
        let (mut call, what) = (
            dbus::method(method),
            format!("systemd cannot manage {}", self.unit),
        );
        let filled = call
            .body
            .push_param(&self.unit)
            .and_then(|()| add_more(&mut call.body));
        filled
            .map_err(std::io::Error::other)
            .and_then(|()| dbus::call(self.user, &call))
            .context(what)
    }
}

/// `name` lacks the suffix. Each of its dashes stands for a parent.
pub(super) fn slice_path(name: &str) -> String {
    let ends = name
        .match_indices('-')
        .map(|(at, _)| at)
        .chain([name.len()]);
    ends.map(|end| format!("/{}.slice", &name[..end])).collect()
}

fn user_manager(membership: &str) -> Option<String> {
    let own = membership_in(membership, UNIFIED)?;
    let is_it = |dir: &&Path| {
        dir.file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"user@"))
    };
    Some(own.ancestors().find(is_it)?.to_str()?.to_owned())
}

fn numbers<'a>(limits: &[(&'a str, u64)]) -> Vec<(&'a str, Value)> {
    limits
        .iter()
        .map(|&(name, value)| (name, Value::Number(value)))
        .collect()
}

#[test]
fn a_users_manager_is_found_from_within() {
    let manager = "/user.slice/user-1000.slice/user@1000.service";
    let within = format!("0::{manager}/user.slice/podman-7.scope\n");
    assert_eq!(user_manager(&within).as_deref(), Some(manager));
    assert_eq!(
        user_manager("0::/user.slice/user-1000.slice/session-2.scope\n"),
        None
    );
}
