//! The keys of one function, in the file or in a deployment.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU16};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use runxc_image::Reference;
use serde::Deserialize;

use super::values::{Route, Size, Time};

const DEFAULT_PORT: u16 = 8080;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Function {
    pub image: Option<Reference>,
    pub bundle: Option<PathBuf>,
    pub rootfs: Option<PathBuf>,
    pub command: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// Read-only, by their place in the container.
    pub volumes: BTreeMap<String, PathBuf>,
    pub memory: Option<Size>,
    pub cpus: Option<NonZeroU8>,
    pub scratch: Size,
    pub port: Option<NonZeroU16>,
    pub ready: Option<Route>,
    pub warm_up: NonZeroU16,
    pub start_timeout: Time,
    pub fresh: bool,
    pub standby: bool,
    pub concurrency: NonZeroU16,
    pub max_instances: NonZeroU16,
    pub queue: u32,
    pub max_body: Size,
    pub timeout: Time,
    pub idle: Time,
}

impl Default for Function {
    fn default() -> Self {
        let count = |number| NonZeroU16::new(number).unwrap_or(NonZeroU16::MIN);
        Self {
            image: None,
            bundle: None,
            rootfs: None,
            command: None,
            env: BTreeMap::new(),
            cwd: None,
            uid: None,
            gid: None,
            volumes: BTreeMap::new(),
            memory: None,
            cpus: None,
            scratch: Size(64 << 20),
            port: None,
            ready: None,
            warm_up: count(1),
            start_timeout: Time::seconds(120),
            fresh: false,
            standby: false,
            concurrency: count(1),
            max_instances: count(16),
            queue: 128,
            max_body: Size(8 << 20),
            timeout: Time::seconds(30),
            idle: Time::seconds(60),
        }
    }
}

impl Function {
    pub fn port(&self) -> u16 {
        self.port.map_or(DEFAULT_PORT, NonZeroU16::get)
    }

    /// Checks the keys against each other, and takes relative paths from `dir`.
    pub fn settle(&mut self, dir: &Path) -> Result<()> {
        let roots = [
            self.image.is_some(),
            self.bundle.is_some(),
            self.rootfs.is_some(),
        ];
        ensure!(
            roots.iter().filter(|&&is_given| is_given).count() == 1,
            "a function needs either `bundle` or `rootfs` or `image`"
        );
        ensure!(
            self.rootfs.is_none() || self.command.is_some(),
            "a function with `rootfs` needs a `command`"
        );
        ensure!(
            !self.fresh || self.concurrency.get() == 1,
            "a `fresh` clone serves one request, so `concurrency` must be 1"
        );
        ensure!(self.scratch.0 >= 1 << 20, "`scratch` must be at least 1m");
        self.image.iter_mut().for_each(|image| image.settle(dir));
        let paths = self.bundle.iter_mut().chain(&mut self.rootfs);
        for path in paths.chain(self.volumes.values_mut()) {
            *path = dir.join(&path);
        }
        Ok(())
    }
}
