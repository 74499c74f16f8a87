//! What operators rely on: true statistics, pods of the right size, resizing and user namespaces.

use runxc_tests::{Containerd, Run, checkout, sh};

use super::cluster::Cluster;

fn create(cluster: &Cluster, file: &str) {
    let file = checkout().join("tests/e2e/kubernetes").join(file);
    let mut create = cluster.kubectl(&["create", "--validate=false", "--filename"]);
    create.arg(file).run().ok();
}

/// The cluster must have the runtime class, and the deployment's secret. It is left without pods.
pub fn check(cluster: &mut Cluster) {
    create(cluster, "operations.yaml");
    let exec = |cluster: &Cluster, pod: &str, script: &str| {
        cluster
            .kubectl(&["exec", pod, "--", "sh", "-ec", script])
            .run()
            .ok()
    };
    // More than the sidecar's limit, which is all that the kubelet tells of the pod.
    cluster.wait_for(
        "the hog",
        &["logs", "partly-limited", "--container=hog"],
        "filled",
    );
    assert_eq!(exec(cluster, "partly-limited", "nproc"), "2");

    let metrics = ["get", "--raw=/api/v1/nodes/node/proxy/metrics/resource"];
    let start = r#"container_memory_working_set_bytes{container="hog",namespace="default",pod="partly-limited"} "#;
    // 50 MiB and a little, as `kubectl top` and autoscalers get it.
    cluster.wait_for("its statistics", &metrics, &format!("{start}5."));
    let text = cluster.kubectl(&metrics).run().ok();
    let bytes = text.split_once(start).unwrap().1.split(' ').next().unwrap();
    assert!(
        (52e6..60e6).contains(&bytes.parse::<f64>().unwrap()),
        "{bytes}"
    );

    cluster.wait_for("the other pod", &["get", "pod", "resizable"], "1/1");
    let change = r#"--patch={"spec": {"containers": [{"name": "main", "resources":
        {"requests": {"memory": "200Mi"}, "limits": {"memory": "200Mi"}}}]}}"#;
    cluster
        .kubectl(&["patch", "pod", "resizable", "--subresource=resize", change])
        .run()
        .ok();
    let limit = [
        "exec",
        "resizable",
        "--",
        "cat",
        "/sys/fs/cgroup/memory.max",
    ];
    cluster.wait_for("the resize", &limit, "209715200");
    exec(
        cluster,
        "resizable",
        "dd if=/dev/zero of=/dev/null bs=150M count=1",
    );

    if Containerd::is_version_2() {
        create(cluster, "own_users.yaml");
        cluster.wait_for(
            "a pod with its own users",
            &["logs", "own-users"],
            "0 0 0 hush",
        );
        let owners = sh("ps -o uid= -C runxc:monitor").run().ok();
        assert!(owners.split_whitespace().any(|uid| uid != "0"), "{owners}");
    }
    cluster
        .kubectl(&["delete", "pods", "--all", "--grace-period=1"])
        .run()
        .ok();
}
