//! Debian's nginx, with two workers on two CPUs, behind a port that podman publishes.

use std::collections::BTreeSet;
use std::process::Command;

use runxc_tests::workloads::NGINX;
use runxc_tests::{Container, Podman, Run, Runtime, wait_until};

#[test]
fn nginx_answers_from_both_workers() {
    let files = NGINX.install(Container::system());
    let rootfs = &files.rootfs;
    let volumes = rootfs.shared().iter();
    let volumes: Vec<_> = volumes.map(|dir| format!("-v={dir}:{dir}:ro")).collect();
    let mut args = vec!["--cpus=2", "--publish=127.0.0.1::80"];
    args.extend(volumes.iter().map(String::as_str));
    args.extend(["--rootfs", rootfs.path().to_str().unwrap()]);
    // With `reuseport`, the kernel spreads connections over the workers by a hash.
    let script =
        "sed -i 's/listen 80/& reuseport/' /etc/nginx/nginx.conf; nproc >/www/cpus; exec nginx";
    args.extend(["sh", "-c", script]);
    let container = Podman(Runtime::Runxc).detach(&args);

    let address = container.command(&["port"]).arg("80").run().ok();
    let get = |path: &str| {
        Command::new("curl")
            .args(["--silent", "--show-error", "--fail", "--noproxy", "*"])
            .args(["--header", "Connection: close"])
            .arg(format!("http://{address}/{path}"))
            .run()
    };
    wait_until("nginx to answer", || get("cpus").status == 0);
    assert_eq!(get("cpus").ok(), "2");
    let large = std::fs::read(rootfs.join("/www/7")).unwrap();
    assert!(get("7").stdout_bytes == large, "the large file differs");

    let answers = get("worker?[1-40]").ok();
    let workers: BTreeSet<_> = answers.lines().collect();
    assert_eq!(workers.len(), 2, "{answers}");
}
