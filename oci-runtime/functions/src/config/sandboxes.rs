//! The table `[sandboxes]`.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use runxc_image::Reference;
use serde::Deserialize;
use toml::Spanned;

use super::{Address, Api, Egress, Function, Name, Route, Size, Time, Tls};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandboxes {
    listen: Option<Address>,
    api_key_file: Option<PathBuf>,
    tls: Option<Tls>,
    public_ports: Option<bool>,
    max_sandboxes: Option<NonZeroU32>,
    max_running: Option<NonZeroU16>,
    max_memory: Option<Size>,
    max_cpus: Option<NonZeroU32>,
    max_disk: Option<Size>,
    max_timeout: Option<Time>,
    pub templates: BTreeMap<Name, Spanned<Template>>,
}

/// Those of all sandboxes together, with the defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub public_ports: bool,
    pub sandboxes: usize,
    pub running: usize,
    pub memory: u64,
    pub cpus: Option<u32>,
    pub disk: u64,
    pub timeout: Time,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Template {
    image: Option<Reference>,
    rootfs: Option<PathBuf>,
    pub command: Option<Vec<String>>,
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    uid: Option<u32>,
    gid: Option<u32>,
    volumes: BTreeMap<String, PathBuf>,
    pub memory: Size,
    pub cpus: NonZeroU8,
    pub scratch: Size,
    port: Option<NonZeroU16>,
    ready: Option<Route>,
    start_timeout: Time,
    pub idle: Time,
    pub egress: Option<Egress>,
    pub max_body: Size,
    pub max_output: Size,
}

impl Sandboxes {
    pub(super) fn api(&self) -> Api {
        Api {
            listen: self.listen.clone(),
            api_key_file: self.api_key_file.clone(),
            tls: self.tls.clone(),
        }
    }

    pub fn limits(&self) -> Limits {
        let host = rustix::system::sysinfo();
        let most_of_host = host.totalram * u64::from(host.mem_unit) / 4 * 3;
        let bytes = |size: &Option<Size>, default| size.as_ref().map_or(default, |size| size.0);
        Limits {
            public_ports: self.public_ports.unwrap_or(true),
            sandboxes: self.max_sandboxes.map_or(10_000, NonZeroU32::get) as usize,
            running: self.max_running.map_or(1000, NonZeroU16::get).into(),
            memory: bytes(&self.max_memory, most_of_host),
            cpus: self.max_cpus.map(NonZeroU32::get),
            disk: bytes(&self.max_disk, 32 << 30),
            timeout: (self.max_timeout.clone()).unwrap_or(Time::seconds(24 * 3600)),
        }
    }
}

impl Default for Template {
    fn default() -> Self {
        Self {
            image: None,
            rootfs: None,
            command: None,
            env: BTreeMap::new(),
            cwd: None,
            uid: None,
            gid: None,
            volumes: BTreeMap::new(),
            memory: Size(512 << 20),
            cpus: NonZeroU8::MIN,
            scratch: Size(512 << 20),
            port: None,
            ready: None,
            start_timeout: Function::default().start_timeout,
            idle: Time::seconds(300),
            egress: None,
            max_body: Size(256 << 20),
            max_output: Size(256 << 20),
        }
    }
}

impl Template {
    pub(super) fn settle(&mut self, dir: &Path) -> Result<()> {
        ensure!(
            self.image.is_some() != self.rootfs.is_some(),
            "a template needs either `rootfs` or `image`"
        );
        let waits = self.port.is_some() || self.ready.is_some();
        ensure!(
            !waits || self.command.is_some(),
            "`port` and `ready` need a `command`"
        );
        ensure!(self.scratch.0 >= 1 << 20, "`scratch` must be at least 1m");
        ensure!(self.idle.0.as_secs() >= 1, "`idle` must be at least 1s");
        self.image.iter_mut().for_each(|image| image.settle(dir));
        let paths = self.rootfs.iter_mut().chain(self.volumes.values_mut());
        paths.for_each(|path| *path = dir.join(&path));
        Ok(())
    }

    /// What shapes its VM. That keeps the files in its own memory.
    pub fn as_function(&self) -> Function {
        let own = self.clone();
        Function {
            memory: Some(Size(own.memory.0 + own.scratch.0)),
            cpus: Some(own.cpus),
            image: own.image,
            rootfs: own.rootfs,
            command: own.command,
            env: own.env,
            cwd: own.cwd,
            uid: own.uid,
            gid: own.gid,
            volumes: own.volumes,
            scratch: own.scratch,
            port: own.port,
            ready: own.ready,
            start_timeout: own.start_timeout,
            ..Function::default()
        }
    }
}
