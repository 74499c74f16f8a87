//! Has systemd make the cgroup, as a transient scope. busctl comes with every systemd.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use runxc_error::{Context, Error, Result};
use runxc_sys::privileges;
use serde::{Deserialize, Serialize};

use super::{PATIENCE, UNIFIED, is_v2, membership_in, within};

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

    /// Starts the scope around `pid`, and returns its path in the hierarchy.
    pub fn start(&self, pid: i32, limits: &[(&str, u64)]) -> Result<PathBuf> {
        let pid = pid.to_string();
        let fixed: [&[&str]; 5] = [
            &["Slice", "s", &self.slice],
            &["PIDs", "au", "1", &pid],
            &["Delegate", "b", "true"],
            &["DefaultDependencies", "b", "false"],
            &["CollectMode", "s", "inactive-or-failed"],
        ];
        let mut call = self.call("StartTransientUnit", "ssa(sv)a(sa(sv))");
        call.arg("fail");
        add_properties(&mut call, &fixed, limits);
        self.run(call.arg("0"))?;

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
        let mut call = self.call("SetUnitProperties", "sba(sv)");
        add_properties(call.arg("true"), &[], limits);
        self.run(&mut call)
    }

    /// Waits until the unit's name is free again. An empty scope goes by itself.
    pub fn stop(&self) {
        if self.run(self.call("StopUnit", "ss").arg("replace")).is_ok() {
            within(PATIENCE, || {
                self.run(&mut self.call("GetUnit", "s")).is_err()
            });
        }
    }

    fn call(&self, method: &str, signature: &str) -> Command {
        let mut busctl = Command::new("busctl");
        busctl.arg(if self.user { "--user" } else { "--system" });
        busctl.args([
            "--",
            "call",
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
        ]);
        busctl.args([
            "org.freedesktop.systemd1.Manager",
            method,
            signature,
            &self.unit,
        ]);
        busctl.stdin(Stdio::null());
        busctl
    }

    fn run(&self, call: &mut Command) -> Result<()> {
        let output = call.output().context("cannot run systemd's busctl")?;
        if output.status.success() {
            return Ok(());
        }
        let message = String::from_utf8_lossy(&output.stderr);
        Err(Error::Failed(format!(
            "systemd cannot manage {}: {}",
            self.unit,
            message.trim()
        )))
    }
}

fn add_properties(call: &mut Command, fixed: &[&[&str]], limits: &[(&str, u64)]) {
    call.arg((fixed.len() + limits.len()).to_string());
    call.args(fixed.concat());
    for (name, value) in limits {
        call.args([name, "t", &value.to_string()]);
    }
}
