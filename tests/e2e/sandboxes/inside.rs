//! Larger things: an engine in a sandbox, and many sandboxes.

use runxc_tests::{Namespace, Rootfs, SandboxHost, checkout, is_installed, json, missing};

#[test]
#[ignore = "long"]
fn docker_builds_and_serves_in_a_sandbox() {
    if !is_installed("docker") {
        missing!("docker is not installed; see tests/e2e/sandboxes/packages");
    }
    let rootfs = Rootfs::system();
    std::fs::copy(
        checkout().join("target/podman/busybox.tar"),
        rootfs.join("busybox.tar"),
    )
    .unwrap();
    let host = SandboxHost::with_root(rootfs, Namespace::create(), "", "memory = '1g'");
    let sandbox = host.create(json!({}));
    let script = "containerd >/containerd.log 2>&1 &
        until ctr version >/dev/null 2>&1; do kill -0 $! || exit; sleep 2; done
        dockerd >/dockerd.log 2>&1 &
        until docker version >/dev/null 2>&1; do kill -0 $! || { tail /dockerd.log; exit 1; }; sleep 2; done
        docker import /busybox.tar base
        printf 'FROM base\\nRUN mkdir /www && echo built >/www/index.html' | docker build --tag web - &&
        docker run --detach --publish 8080:80 web httpd -f -h /www &&
        curl --silent --retry 20 --retry-all-errors 127.0.0.1:8080";
    host.sh(&sandbox, script);
    let fork = host.fork(&sandbox, 1).remove(0);
    let headers = format!("Host: 8080-{}.example.test\r\n", fork.id);
    assert_eq!(
        host.send("GET /", &headers, &[]).unwrap().text(200),
        "built\n"
    );
}

#[test]
#[ignore = "long"]
fn five_hundred_run_at_once() {
    let host = SandboxHost::start("", "idle = '1h'");
    let all = Vec::from_iter((0..500).map(|_| host.create(json!({}))));
    assert_eq!(host.monitors().len(), 500);
    for sandbox in &all {
        assert_eq!(host.sh(sandbox, "hostname"), sandbox.id);
        host.kill(sandbox);
    }
}
