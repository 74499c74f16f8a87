//! A container that is driven through the runtime's own command line.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::clean_up;
use crate::{Mode, Output, Rootfs, Run, Running, Runtime, Stats, scratch, unique_name};

const CPU_PERIOD: u32 = 100_000;

/// A bundle, an ID and a state directory of its own. Dropping it runs `delete --force`.
///
/// It starts out as podman would make it, with one CPU, no network and no seccomp profile.
pub struct Container {
    pub id: String,
    /// config.json. Every command writes it out anew.
    pub config: Value,
    pub rootfs: Rootfs,
    runtime: Vec<&'static str>,
    bundle: TempDir,
    /// In place of its own state directory.
    state: Option<PathBuf>,
}

impl Container {
    /// Busybox on runxc.
    pub fn busybox() -> Self {
        Self::new(Rootfs::busybox())
    }

    /// This machine's own programs on runxc.
    pub fn system() -> Self {
        Self::new(Rootfs::system())
    }

    pub fn new(rootfs: Rootfs) -> Self {
        let id = unique_name();
        let mut config: Value = serde_json::from_str(include_str!("config.json")).unwrap();
        config["root"]["path"] = json!(rootfs.path());
        config["linux"]["cgroupsPath"] = json!(format!("/{id}"));
        let shared = rootfs.shared().to_vec();
        let container = Self {
            id,
            config,
            rootfs,
            runtime: vec![Runtime::Runxc.name()],
            bundle: scratch(),
            state: None,
        };
        let bind = |container: Self, path| container.bind(path, path, "ro");
        shared.into_iter().fold(container, bind).cpus(1)
    }

    /// Another bundle, ID and state directory for the same config and files, as on another host.
    pub fn twin(&self) -> Self {
        let mut twin = Self::system();
        twin.config = self.config.clone();
        twin.config["linux"]["cgroupsPath"] = json!(format!("/{}", twin.id));
        twin
    }

    /// For the members of a pod, which must have one `--root`.
    pub fn sharing_state_with(mut self, first: &Self) -> Self {
        self.state = Some(first.bundle().join("state"));
        self
    }

    pub fn runtime(self, runtime: Runtime) -> Self {
        self.other_runtime(&[runtime.name()])
    }

    /// Any program with runc's command line, and its global options.
    pub fn other_runtime(mut self, command: &[&'static str]) -> Self {
        self.runtime = command.to_vec();
        self
    }

    /// Sets the value at a path such as `/process/user/uid`, making the objects above it.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *self.field(path) = value.into();
        self
    }

    /// Appends to the array at a path such as `/process/env`.
    pub fn push(mut self, path: &str, value: impl Into<Value>) -> Self {
        match self.field(path) {
            Value::Array(items) => items.push(value.into()),
            other => *other = json!([value.into()]),
        }
        self
    }

    fn field(&mut self, path: &str) -> &mut Value {
        let keys = path.split('/').skip(1);
        keys.fold(&mut self.config, |value, key| &mut value[key])
    }

    pub fn args(self, args: &[&str]) -> Self {
        self.set("/process/args", args)
    }

    /// Runs a shell script that stops at its first error.
    pub fn sh(self, script: &str) -> Self {
        self.args(&["sh", "-ec", script])
    }

    /// Puts a guest program on the container's PATH.
    #[track_caller]
    pub fn install(self, name: &str) -> Self {
        self.rootfs.install(name);
        self
    }

    /// Installs the guest program `args[0]`, and runs it.
    #[track_caller]
    pub fn program(self, args: &[&str]) -> Self {
        self.install(args[0]).args(args)
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.config["annotations"][key] = value.into();
        self
    }

    pub fn mode(self, mode: Mode) -> Self {
        match mode.annotation() {
            Some((key, value)) => self.annotation(key, value),
            None => self,
        }
    }

    pub fn cpus(self, count: u32) -> Self {
        let limit = json!({"quota": count * CPU_PERIOD, "period": CPU_PERIOD});
        self.set("/linux/resources/cpu", limit)
    }

    pub fn memory_mib(self, size: u64) -> Self {
        self.set("/linux/resources/memory/limit", size << 20)
    }

    /// Adds a capability, named as in `CAP_SYS_PTRACE`.
    pub fn capability(self, name: &str) -> Self {
        let add = |this: Self, set| this.push(&format!("/process/capabilities/{set}"), name);
        ["bounding", "effective", "permitted"]
            .into_iter()
            .fold(self, add)
    }

    /// As an engine's `--privileged` makes it, with some of the host's devices listed.
    pub fn privileged(self) -> Self {
        let all = crate::sh("runxc features").run().json()["linux"]["capabilities"].take();
        let sets = json!({"bounding": all, "effective": all, "permitted": all});
        let device =
            |path, major, minor| json!({"path": path, "type": "c", "major": major, "minor": minor});
        let mut this = self
            .set("/process/capabilities", sets)
            .set("/linux/maskedPaths", json!([]))
            .set("/linux/readonlyPaths", json!([]))
            .set(
                "/linux/resources/devices",
                json!([{"allow": true, "access": "rwm"}]),
            )
            .set(
                "/linux/devices",
                json!([device("/dev/mem", 1, 1), device("/dev/kvm", 10, 232)]),
            );
        for mount in this.config["mounts"].as_array_mut().unwrap() {
            if matches!(mount["type"].as_str(), Some("sysfs" | "cgroup")) {
                mount["options"] = json!(["rw"]);
            }
        }
        this
    }

    /// Mounts a host file or directory. `access` is `ro` or `rw`.
    pub fn bind(self, source: impl AsRef<Path>, destination: &str, access: &str) -> Self {
        let mount = json!({
            "type": "bind",
            "source": source.as_ref(),
            "destination": destination,
            "options": ["rbind", "rprivate", access],
        });
        self.push("/mounts", mount)
    }

    /// Joins an existing namespace, such as `network`, in place of a new one.
    pub fn namespace(mut self, kind: &str, path: impl AsRef<Path>) -> Self {
        if let Value::Array(namespaces) = self.field("/linux/namespaces") {
            namespaces.retain(|namespace| namespace["type"] != kind);
        }
        let namespace = json!({"type": kind, "path": path.as_ref()});
        self.push("/linux/namespaces", namespace)
    }

    /// The directory of config.json. The runtime's `--root` is its subdirectory `state`.
    pub fn bundle(&self) -> &Path {
        self.bundle.path()
    }

    /// `RUNTIME --root STATE` in the bundle, for the caller to complete.
    pub fn cli(&self) -> Command {
        let partial = self.bundle().join(unique_name());
        fs::write(&partial, self.config.to_string()).unwrap();
        fs::rename(partial, self.bundle().join("config.json")).unwrap();
        self.bare_cli()
    }

    fn bare_cli(&self) -> Command {
        let mut command = Command::new(self.runtime[0]);
        command.args(&self.runtime[1..]);
        let own = self.bundle().join("state");
        command
            .arg("--root")
            .arg(self.state.as_ref().unwrap_or(&own));
        command.current_dir(self.bundle());
        command
    }

    /// `RUNTIME --root STATE WORDS... ID`, as in `command(&["delete", "--force"])`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.cli();
        command.args(words).arg(&self.id);
        command
    }

    /// Runs the container to its end.
    #[track_caller]
    pub fn run(&self) -> Output {
        self.command(&["run"]).run()
    }

    /// Runs the container in the background. Wait for its first output before using it.
    #[track_caller]
    pub fn spawn(&self) -> Running {
        self.command(&["run"]).start()
    }

    /// Creates the container. Its output keeps arriving in the result.
    #[track_caller]
    pub fn create(&self) -> Running {
        let mut create = self.command(&["create"]).start();
        create.wait().ok();
        create
    }

    /// Runs a shell script in the running container.
    #[track_caller]
    pub fn exec(&self, script: &str) -> Output {
        self.command(&["exec"]).args(["sh", "-ec", script]).run()
    }

    #[track_caller]
    pub fn kill(&self, signal: &str) {
        self.command(&["kill"]).arg(signal).run().ok();
    }

    #[track_caller]
    pub fn state(&self) -> Value {
        self.command(&["state"]).run().json()
    }

    /// The status in its state, or `absent`.
    #[track_caller]
    pub fn status(&self) -> String {
        let state = self.command(&["state"]).run();
        match state.stderr.contains("does not exist") {
            true => "absent".to_owned(),
            false => state.json()["status"].as_str().unwrap().to_owned(),
        }
    }

    /// The live process of this name in its cgroup, such as `runxc:monitor`.
    pub fn helper(&self, name: &str) -> Option<u32> {
        let is_it = |pid: &u32| {
            let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
            read("comm").trim() == name
                && read("cgroup").contains(&format!("/{}", self.id))
                && !read("cmdline").is_empty()
        };
        let names = fs::read_dir("/proc").unwrap().flatten();
        let mut pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.find(is_it)
    }

    /// The running container's /proc/xlibos/stats.
    #[track_caller]
    pub fn stats(&self) -> Stats {
        let mut cat = self.command(&["exec"]);
        Stats::parse(&cat.args(["cat", "/proc/xlibos/stats"]).run().ok())
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        clean_up(self.bare_cli().args(["delete", "--force", &self.id]));
    }
}
