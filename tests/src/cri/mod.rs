//! A client of the CRI, as the kubelet is. The field numbers are those of `runtime.v1`.

mod protobuf;

use std::fs;
use std::path::Path;
use std::process::Command;

pub use self::protobuf::{Message, of};
use crate::{Containerd, Run, sh, unique_name, wait_until};

const EXITED: u64 = 2;
const OWN_NAMESPACE: u64 = 1;
const NAMESPACE_OF_TARGET: u64 = 3;

#[track_caller]
pub fn call(node: &Containerd, method: &str, request: Message) -> Message {
    try_call(node, method, request).unwrap_or_else(|error| panic!("{method}: {error}"))
}

fn try_call(node: &Containerd, method: &str, request: Message) -> Result<Message, String> {
    let length = (request.0.len() as u32).to_be_bytes();
    let output = Command::new("curl")
        .args(["--silent", "--http2-prior-knowledge", "--data-binary", "@-"])
        .args([
            "--header",
            "content-type: application/grpc",
            "--header",
            "te: trailers",
        ])
        .args(["--dump-header", "/dev/stderr", "--unix-socket"])
        .arg(node.path("socket"))
        .arg(format!(
            "http://localhost/runtime.v1.RuntimeService/{method}"
        ))
        .run_with_input([&[0], &length[..], &request.0].concat());
    match output.stdout_bytes.get(5..) {
        Some(answer) => Ok(Message(answer.to_vec())),
        None => Err(output.stderr),
    }
}

pub fn memory(mib: u64) -> Message {
    Message::default().with_number(4, mib << 20)
}

fn pid_namespace(options: Message) -> Message {
    Message::default().with(
        15,
        Message::default().with(2, Message::default().with(3, options)),
    )
}

/// The settings of a container, to be joined with [`Pod::start`].
pub fn limited_to(mib: u64) -> Message {
    Message::default().with(15, of(memory(mib)))
}

pub fn beside(target: &str) -> Message {
    pid_namespace(
        Message::default()
            .with_number(2, NAMESPACE_OF_TARGET)
            .with(4, target),
    )
}

pub fn volume(source: &Path, place: &str, read_only: bool) -> Message {
    let mount = of(place).with(2, source.to_str().unwrap());
    Message::default().with(7, mount.with_number(3, read_only.into()))
}

pub struct Pod {
    pub id: String,
    config: Message,
}

impl Pod {
    /// Its containers have this much memory and one CPU in all.
    pub fn run(node: &Containerd, mib: u64) -> Self {
        Self::run_under("runxc", node, mib)
    }

    pub fn run_under(handler: &str, node: &Containerd, mib: u64) -> Self {
        Self::run_in("", handler, node, mib)
    }

    /// `cgroup` is the path of the one that the kubelet makes for a pod.
    pub fn run_in(cgroup: &str, handler: &str, node: &Containerd, mib: u64) -> Self {
        Self::run_with(handler, node, mib, cgroup, Message::default())
    }

    /// As for `hostUsers: false`. Also returns the setting that each of its containers needs.
    pub fn with_own_users(node: &Containerd) -> (Self, Message) {
        let range = || {
            Message::default()
                .with_number(1, 100_000)
                .with_number(3, 65_536)
        };
        let users =
            Message::default().with(5, Message::default().with(2, range()).with(3, range()));
        let setting = pid_namespace(Message(users.0.clone()));
        (Self::run_with("runxc", node, 256, "", users), setting)
    }

    fn run_with(
        handler: &str,
        node: &Containerd,
        mib: u64,
        cgroup: &str,
        namespaces: Message,
    ) -> Self {
        let name = unique_name();
        let own_pids = namespaces.with_number(2, OWN_NAMESPACE);
        let size = memory(mib).with_number(1, 100_000).with_number(2, 100_000);
        let linux = of(cgroup).with(2, of(own_pids)).with(5, size);
        let config = of(of(&name).with(2, &name).with(3, "test"))
            .with(2, "pod")
            .with(3, node.dir().to_str().unwrap())
            .with(8, linux);
        let id = call(node, "RunPodSandbox", of(&config).with(2, handler)).text(&[1]);
        Self { id, config }
    }

    pub fn address(&self, node: &Containerd) -> String {
        call(node, "PodSandboxStatus", of(&self.id)).text(&[1, 5, 1])
    }

    /// Runs a script in a new container, and returns its ID. [`log`] takes its name.
    #[track_caller]
    pub fn start(&self, node: &Containerd, name: &str, script: &str, more: &[Message]) -> String {
        let mut config = of(of(name)).with(2, of(Containerd::IMAGE));
        config = config.with(3, "sh").with(3, "-ec").with(3, script);
        config = config.with(11, format!("{name}.log"));
        let own_pids = pid_namespace(Message::default().with_number(2, OWN_NAMESPACE));
        for setting in [own_pids].iter().chain(more) {
            config.0.extend(&setting.0);
        }
        let request = of(&self.id).with(2, config).with(3, &self.config);
        let id = call(node, "CreateContainer", request).text(&[1]);
        call(node, "StartContainer", of(&id));
        id
    }

    pub fn remove(&self, node: &Containerd) {
        call(node, "StopPodSandbox", of(&self.id));
        call(node, "RemovePodSandbox", of(&self.id));
    }
}

/// Each line with its stream, as in `stdout F text`.
pub fn log(node: &Containerd, name: &str) -> String {
    let text = fs::read_to_string(node.path(&format!("{name}.log"))).unwrap_or_default();
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    Vec::from_iter(lines.map(|(_time, rest)| rest)).join("\n")
}

/// As an exec probe does.
#[track_caller]
pub fn exec(node: &Containerd, id: &str, script: &str) -> String {
    let request = of(id).with(2, "sh").with(2, "-ec").with(2, script);
    let answer = call(node, "ExecSync", request);
    assert_eq!(answer.number(&[3]), 0, "{script}: {}", answer.text(&[2]));
    answer.text(&[1])
}

/// Waits for a container's exit, and returns the status and the reason.
pub fn exit(node: &Containerd, id: &str) -> (u64, String) {
    let status = || call(node, "ContainerStatus", of(id));
    wait_until("an exit", || status().number(&[1, 3]) == EXITED);
    let status = status();
    (status.number(&[1, 7]), status.text(&[1, 10]))
}

/// Checks that nothing of these containers is left on the host.
pub fn assert_gone(node: &Containerd, ids: &[&str]) {
    wait_until("the shim to end", || node.shims().is_empty());
    for id in ids {
        let mut find = sh(r#"grep -ls "$1" /proc/[0-9]*/cgroup || true
            find /sys/fs/cgroup /run/containerd/runxc -name "*$1*" 2>/dev/null || true
            grep "$1[^/]*/rootfs" /proc/self/mountinfo || true"#);
        // The name of a workload's cgroup has only this much of it.
        find.arg(&id[..id.len().min(32)]);
        wait_until("its clean-up", || find.run().ok().is_empty());
    }
}
