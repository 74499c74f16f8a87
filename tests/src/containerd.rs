//! A containerd of its own, with CNI, in a network namespace of its own.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::process::clean_up;
use crate::{Namespace, Run, Running, checkout, json, scratch, sh, wait_until};

const SHIM: &str = "containerd-shim-runxc-v2";
const RUNXC_SETTINGS: &str = "runxc.toml";

/// Dropping it removes its tasks.
pub struct Containerd {
    daemon: Option<Running>,
    pub network: Namespace,
    dir: TempDir,
}

impl Containerd {
    /// Busybox. Its command sleeps, so it is also the image of the pods' sandboxes.
    pub const IMAGE: &str = "localhost/busybox:latest";

    /// One of its programs. `RUNXC_CONTAINERD` names the directory of another version's.
    fn program(name: &str) -> String {
        std::env::var("RUNXC_CONTAINERD").map_or(name.into(), |dir| format!("{dir}/{name}"))
    }

    pub fn is_version_2() -> bool {
        let version = Command::new(Self::program("containerd"))
            .arg("--version")
            .run()
            .ok();
        let number = version.split_whitespace().nth(2).unwrap();
        number.trim_start_matches('v').starts_with("2.")
    }

    /// The tables of the CRI's settings, for containers and for images.
    pub fn cri_tables() -> [&'static str; 2] {
        match Self::is_version_2() {
            true => [
                r#"plugins."io.containerd.cri.v1.runtime""#,
                r#"plugins."io.containerd.cri.v1.images""#,
            ],
            false => [r#"plugins."io.containerd.grpc.v1.cri""#; 2],
        }
    }

    /// With the runtime handlers `runc` and, from the snippet that is shipped, `runxc`.
    pub fn start() -> Self {
        Self::start_with(|settings| settings)
    }

    /// `change` gets the text of config.toml, which ends in the CRI's table for containers.
    pub fn start_with(change: impl FnOnce(String) -> String) -> Self {
        let mut this = Self {
            daemon: None,
            network: Namespace::create(),
            dir: scratch(),
        };
        // As /run/containerd does, it lets the root of a pod's user namespace through.
        fs::set_permissions(this.dir(), fs::Permissions::from_mode(0o711)).unwrap();
        let (dir, image) = (this.dir().display(), Self::IMAGE);
        let [cri, images] = Self::cri_tables();
        let (snippet, last_tables) = match Self::is_version_2() {
            true => (
                "containerd-2.toml",
                format!("[{images}.pinned_images]\nsandbox = {image:?}\n[{cri}]"),
            ),
            false => (
                "containerd.toml",
                format!("[{cri}]\nsandbox_image = {image:?}"),
            ),
        };
        let snippet = fs::read_to_string(checkout().join("xtask/dist/engines").join(snippet));
        let shim = sh("command -v $1").arg(SHIM).run().ok();
        let settings = format!(
            r#"root = "{dir}/root"
state = "{dir}/state"
grpc.address = "{dir}/socket"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
{}
[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[{cri}.cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{dir}/cni"
{last_tables}
disable_apparmor = true
netns_mounts_under_state_dir = true
"#,
            snippet
                .unwrap()
                .replace(&format!("/usr/bin/{SHIM}"), shim.trim())
        );
        let network = json!({"cniVersion": "0.4.0", "name": "test", "plugins": [{
            "type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
            "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "dataDir": this.path("ipam")},
        }, {"type": "portmap", "capabilities": {"portMappings": true}}]});
        fs::create_dir(this.path("cni")).unwrap();
        fs::write(this.path("cni/test.conflist"), network.to_string()).unwrap();
        fs::write(this.path("config.toml"), change(settings)).unwrap();
        this.launch();
        // critest takes any process named `sleep` for its own.
        let config = json!({"Cmd": ["busybox", "sleep", "1000d"]});
        this.import(
            &[image],
            &checkout().join("target/podman/busybox.tar"),
            config,
        );
        this
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Makes an image of one layer.
    pub fn import(&self, names: &[&str], layer: &Path, mut config: crate::Value) {
        let sum = sh("sha256sum <$1 | cut -c 1-64").arg(layer).run().ok();
        config["Env"] = json!(["PATH=/bin:/usr/bin:/usr/sbin"]);
        let image = json!({"architecture": "amd64", "os": "linux", "config": config,
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{sum}")]}});
        let manifest = json!([{"Config": "image.json", "RepoTags": names, "Layers": ["layer"]}]);
        let dir = scratch();
        fs::write(dir.path().join("image.json"), image.to_string()).unwrap();
        fs::write(dir.path().join("manifest.json"), manifest.to_string()).unwrap();
        let mut pack = sh("cp $1 layer; tar --create --file archive layer *.json");
        pack.arg(layer).current_dir(&dir).run().ok();
        let mut import = self.ctr(&["images", "import"]);
        import.arg(dir.path().join("archive")).run().ok();
    }

    /// Also after [`Self::kill`].
    pub fn launch(&mut self) {
        let mut command = self.network.command(&Self::program("containerd"));
        if let Ok(dir) = std::env::var("RUNXC_CONTAINERD") {
            command.env("PATH", format!("{dir}:{}", std::env::var("PATH").unwrap()));
        }
        if self.path(RUNXC_SETTINGS).exists() {
            command.env("RUNXC_CONFIG", self.path(RUNXC_SETTINGS));
        }
        let mut daemon = command
            .arg("--config")
            .arg(self.path("config.toml"))
            .start();
        daemon.wait_for("containerd successfully booted");
        self.daemon = Some(daemon);
        wait_until("the CRI", || self.log().contains("Start streaming server"));
    }

    /// Restarts it, so that its shims read this config.toml of runxc's.
    pub fn set_runxc_settings(&mut self, text: &str) {
        fs::write(self.path(RUNXC_SETTINGS), text).unwrap();
        self.kill();
        self.launch();
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn log(&self) -> String {
        self.daemon
            .as_ref()
            .map(Running::stderr)
            .unwrap_or_default()
    }

    /// `ctr ARGS...`, in Kubernetes' namespace.
    pub fn ctr(&self, args: &[&str]) -> Command {
        let mut ctr = Command::new(Self::program("ctr"));
        ctr.arg("--address").arg(self.path("socket"));
        ctr.args(["--namespace", "k8s.io", "--connect-timeout", "4m"]);
        ctr.args(args);
        ctr
    }

    /// The process IDs of its shims for runxc.
    pub fn shims(&self) -> Vec<String> {
        let mut find = sh(r#"pgrep -f "^[^ ]*shim-runxc-v2 .*$1" || true"#);
        let found = find.arg(self.path("socket")).run().ok();
        found.lines().map(Into::into).collect()
    }
}

impl Drop for Containerd {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let complaints = log
                .lines()
                .filter(|line| !line.contains("level=info") && !line.contains("devmapper"));
            eprintln!(
                "containerd said:\n{}",
                Vec::from_iter(complaints).join("\n")
            );
        }
        let script = r#"ctr() { command ctr --address "$1/socket" --namespace k8s.io "${@:2}"; }
            ctr "$1" tasks list --quiet | while read -r id; do
                ctr "$1" tasks delete --force "$id" || true
            done"#;
        clean_up(sh(script).arg(self.dir()));
        self.kill();
        let script = r#"findmnt --raw --noheadings --output TARGET | grep -F "$1/" | sort --reverse |
            xargs --no-run-if-empty umount --lazy"#;
        clean_up(sh(script).arg(self.dir()));
    }
}
