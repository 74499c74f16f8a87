//! Pods from specs in the form that CRI-O's source writes. CRI-O itself does not run here.

use runxc_tests::{Container, Namespace, Run, scratch, sh};
use tempfile::TempDir;

/// CRI-O makes a pod's namespaces before its first container, and keeps them as files.
struct Pinned {
    network: Namespace,
    dir: TempDir,
}

impl Pinned {
    fn new() -> Self {
        let (network, dir) = (Namespace::create(), scratch());
        let mut pin = sh("touch ipc uts; unshare --ipc=ipc --uts=uts true");
        pin.current_dir(&dir).run().ok();
        Self { network, dir }
    }

    fn container(&self, kind: &str) -> Container {
        let resources =
            r#"{"cpu_period":100000,"cpu_quota":50000,"memory_limit_in_bytes":134217728}"#;
        Container::busybox()
            .namespace("network", self.network.path())
            .namespace("ipc", self.dir.path().join("ipc"))
            .namespace("uts", self.dir.path().join("uts"))
            .annotation("io.container.manager", "cri-o")
            .annotation("io.kubernetes.cri-o.ContainerType", kind)
            .annotation("io.kubernetes.cri-o.PodLinuxResources", resources)
    }

    fn infra(&self) -> Container {
        self.container("sandbox")
            .set("/process/user/uid", 65535)
            .set("/process/capabilities", runxc_tests::json!({}))
            .set("/process/oomScoreAdj", -998)
            .sh("echo up; exec sleep 1d")
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        sh("umount ipc uts").current_dir(&self.dir).run().ok();
    }
}

#[test]
fn a_pod_shares_its_pinned_namespaces_and_is_sized_and_scored_as_a_whole() {
    let pinned = Pinned::new();
    let infra = pinned.infra();
    sh("chmod 755 $1").arg(infra.rootfs.path()).run().ok();
    let mut running = infra.spawn();
    running.wait_for("up");
    let score = format!(
        "/proc/{}/oom_score_adj",
        infra.helper("runxc:monitor").unwrap()
    );
    let score = || std::fs::read_to_string(&score).unwrap();
    assert_eq!(score(), "-998\n");

    let namespaces = "readlink /proc/self/ns/ipc; readlink /proc/self/ns/uts";
    let member = |score: i32, script: &str| {
        let member = pinned.container("container").sharing_state_with(&infra);
        member
            .set("/process/oomScoreAdj", score)
            .sh(script)
            .run()
            .ok()
    };
    assert_eq!(member(900, namespaces), infra.exec(namespaces).ok());
    let total = member(
        990,
        "touch /own; awk '/MemTotal/ { print $2 }' /proc/meminfo",
    );
    assert!((128..192).contains(&(total.parse::<u32>().unwrap() >> 10)));
    assert_eq!(score(), "900\n");
}

#[test]
fn a_pod_is_refused_if_its_packets_would_bypass_rules() {
    for (program, arguments) in [
        ("nft", "add table inet mesh"),
        (
            "iptables-legacy",
            "-t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001",
        ),
    ] {
        let pinned = Pinned::new();
        pinned
            .network
            .command(program)
            .args(arguments.split(' '))
            .run()
            .ok();
        pinned
            .infra()
            .run()
            .fails_with("which a VM's packets would bypass");
    }
}

#[test]
fn annotations_alone_do_not_make_a_pod() {
    let pinned = Pinned::new();
    let shared = pinned.container("container").sh("true");
    shared
        .run()
        .fails_with("can be shared only with a runxc container");
}
