use std::io::Read;

use oci_spec::runtime::LinuxResources;
use runxc_protocol::Request;
use serde_json::Value;

use crate::cgroup::HostLimits;
use crate::config::{self, Limits};
use crate::error::{Error, Result};
use crate::monitor::TIME_LIMIT;
use crate::{Container, Status};

const NAME: &str = "the resources";

/// Reads the JSON that [`Container::update`] takes, within the limit for configuration files.
pub fn read_resources(source: impl Read) -> Result<Value> {
    config::parse(&config::read_from(source, NAME)?, NAME)
}

impl Container {
    /// Changes the limits that `resources`, in the form of `linux.resources`, names. A VM cannot
    /// grow, so a limit above its size is refused.
    pub fn update(&self, resources: &Value) -> Result<()> {
        self.require(
            "update",
            &[Status::Created, Status::Running, Status::Paused],
        )?;
        let resources: LinuxResources = config::parse(resources.to_string().as_bytes(), NAME)?;
        let (limits, vm) = (Limits::parse(&resources)?, self.vm()?.shape.size);
        if let Some((what, reason)) = vm.shortfall(&limits) {
            return Err(Error::refused(what, format!("{reason}, and cannot grow")));
        }
        self.record.cgroup.update(&HostLimits {
            resources: &resources,
            limits: &limits,
            vm,
        })?;
        let request = Request::Update {
            id: self.guest_name(),
            resources: limits.for_guest(),
        };
        self.while_thawed(|| self.ask(&request, TIME_LIMIT))
            .map(drop)
    }
}
