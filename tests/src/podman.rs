//! Containers that are driven through podman.

use std::process::Command;
use std::sync::Once;

use crate::process::clean_up;
use crate::{Output, Run, Runtime, unique_name};

/// Podman with one runtime. The image `busybox` is always there.
#[derive(Clone, Copy)]
pub struct Podman(pub Runtime);

impl Podman {
    /// All podmans share one file of locks, and one fails if two of them make it at once.
    pub fn make_locks() {
        static MADE: Once = Once::new();
        MADE.call_once(|| drop(Command::new("podman").arg("ps").run().ok()));
    }

    /// `podman --runtime RUNTIME ARGS...`
    pub fn command(self, args: &[&str]) -> Command {
        Self::make_locks();
        let mut podman = Command::new("podman");
        podman.args(["--runtime", self.0.name()]).args(args);
        podman
    }

    /// A fresh container name, for a test that writes its own command line.
    pub fn reserve(self) -> PodmanContainer {
        PodmanContainer {
            name: unique_name(),
            podman: self,
        }
    }

    /// `podman run --rm ARGS...`, with the defaults of [`PodmanContainer::run_command`].
    #[track_caller]
    pub fn run(self, args: &[&str]) -> Output {
        let mut container = self.reserve();
        let output = container.run_command(&[&["--rm"], args].concat()).run();
        container.name.clear();
        output
    }

    /// `podman run --detach ARGS...`, with the defaults of [`PodmanContainer::run_command`].
    #[track_caller]
    pub fn detach(self, args: &[&str]) -> PodmanContainer {
        let container = self.reserve();
        let args = [&["--detach"], args].concat();
        container.run_command(&args).run().ok();
        container
    }

    /// `podman pod create ARGS...`, with busybox for its infra container.
    #[track_caller]
    pub fn pod(self, args: &[&str]) -> Pod {
        let pod = Pod {
            name: unique_name(),
            podman: self,
        };
        let create = [
            "pod",
            "create",
            "--infra-image=localhost/busybox",
            "--name",
            &pod.name,
        ];
        // With cgroupfs, Podman 4.3 forbids a pod's own cgroup every device, even under runc.
        let mut create = self.command(&create);
        create.arg("--share-parent=false").args(args).run().ok();
        pod
    }
}

/// A named pod, removed when dropped.
pub struct Pod {
    pub name: String,
    podman: Podman,
}

impl Drop for Pod {
    fn drop(&mut self) {
        clean_up(
            &mut self
                .podman
                .command(&["pod", "rm", "--force", "--time=0", &self.name]),
        );
    }
}

/// A named container. Dropping it runs `podman rm --force`.
pub struct PodmanContainer {
    pub name: String,
    podman: Podman,
}

impl PodmanContainer {
    /// `podman run --name NAME ARGS...`. To save time, the container has one CPU and no network,
    /// unless `args` has a flag about them.
    pub fn run_command(&self, args: &[&str]) -> Command {
        let lacks = |flags: &[&str]| {
            let is_flag = |arg: &&str| flags.contains(&arg.split('=').next().unwrap_or(arg));
            !args.iter().any(is_flag)
        };
        let mut run = self.podman.command(&["run", "--name", &self.name]);
        run.args(lacks(&["--cpus", "--cpuset-cpus", "--cpu-quota"]).then_some("--cpus=1"));
        run.args(lacks(&["--network", "--pod", "--publish", "-p"]).then_some("--network=none"));
        run.args(args);
        run
    }

    /// `podman WORDS... NAME`, as in `command(&["stop", "--time=5"])`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.podman.command(words);
        command.arg(&self.name);
        command
    }

    /// Runs a shell script in the running container.
    #[track_caller]
    pub fn exec(&self, script: &str) -> Output {
        self.command(&["exec"]).args(["sh", "-ec", script]).run()
    }

    /// Evaluates a template such as `{{.State.ExitCode}}`.
    #[track_caller]
    pub fn inspect(&self, format: &str) -> String {
        self.command(&["inspect", "--format", format]).run().ok()
    }
}

impl Drop for PodmanContainer {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            clean_up(&mut self.command(&["rm", "--force", "--ignore", "--time=0"]));
        }
    }
}
