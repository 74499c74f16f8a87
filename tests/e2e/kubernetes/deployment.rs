use std::fs;

use runxc_tests::{Run, checkout, missing, prepared, skip, wait_until};

use super::cluster::Cluster;

#[test]
#[ignore = "long"]
fn kubernetes_runs_a_deployment() {
    if !prepared("kubernetes").join("bin/kubelet").exists() {
        missing!("Kubernetes comes from conda-forge, and micromamba is not installed");
    }
    if !runxc_tests::is_in_testbed() {
        skip!("a kubelet changes its machine's sysctls; set RUNXC_TESTBED=1");
    }
    let mut cluster = Cluster::start();
    let files = [
        "xtask/dist/engines/runtime-class.yaml",
        "tests/e2e/kubernetes/deployment.yaml",
    ];
    let files = files.map(|file| format!("--filename={}", checkout().join(file).display()));
    cluster
        .kubectl(&["create", "--validate=false"])
        .args(files)
        .run()
        .ok();
    cluster.wait_for("the pod", &["get", "pods"], "2/2");
    let name = cluster
        .kubectl(&["get", "pods", "--output=name"])
        .run()
        .ok();
    let pod = name.strip_prefix("pod/").unwrap();
    cluster.wait_for("its log", &["logs", pod, "--container=client"], "got first");

    let exec = [
        "exec",
        "--stdin",
        pod,
        "--container=client",
        "--",
        "sh",
        "-ec",
    ];
    let same_vm = "cmp /work/boot_id /proc/sys/kernel/random/boot_id; test -e /proc/xlibos/stats";
    let mut cat = cluster.kubectl(&exec);
    cat.arg(format!("{same_vm}; cat - /secret/word; exit 3"));
    assert_eq!(cat.run_with_input("say ").exits_with(3), "say hush");

    let (content, there) = ("data".repeat(50_000), format!("{pod}:/tmp/file"));
    fs::write(cluster.node.path("out"), &content).unwrap();
    for ends in [["out", &there], [&there, "back"]] {
        cluster.kubectl(&["cp"]).args(ends).run().ok();
    }
    assert!(fs::read_to_string(cluster.node.path("back")).unwrap() == content);

    let mut forward = cluster.kubectl(&["port-forward", pod, "8081:81"]).start();
    forward.wait_for("Forwarding from");
    let mut curl = cluster.node.network.command("curl");
    assert_eq!(
        curl.args(["--silent", "127.0.0.1:8081"]).run().ok(),
        "first"
    );
    let change = r#"--patch={"data": {"index.html": "second"}}"#;
    cluster
        .kubectl(&["patch", "configmap", "site", change])
        .run()
        .ok();
    wait_until("the ConfigMap", || curl.run().stdout == "second");
    drop(forward);

    let _ = cluster.kubectl(&exec).arg("touch /work/crash").run();
    cluster.wait_for(
        "a restart",
        &["logs", pod, "--container=client"],
        "got second",
    );
    cluster.kubectl(&exec).arg(same_vm).run().ok();
    assert_eq!(cluster.node.shims().len(), 1);

    cluster
        .kubectl(&["delete", "deployment", "site"])
        .run()
        .ok();
    cluster.wait_for(
        "its end",
        &["get", "pods", "--output=json"],
        "\"items\": []",
    );
    super::operations::check(&mut cluster);
    runxc_tests::cri::assert_gone(&cluster.node, &[]);
}
