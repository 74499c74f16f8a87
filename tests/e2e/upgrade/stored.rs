//! Snapshots, kernels and configuration files of the release.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use runxc_tests::{
    Container, Counter, FunctionHost, Namespace, Network, Rootfs, Run, Runtime, TIME_LIMIT,
    scratch, wait_until,
};

use super::{on_release, release};

/// Every key that the release reads.
const SETTINGS: &str = r#"version = 1
memory = "300m"
vcpus = 2
mode = "ring3"
abom = "off"
kernel = "own"
cpu = "x86-64-v2"
allowed_annotations = ["io.runxc.mode"]
merge_pages_for = "tenant"
kernel_folder = "FOLDER"
"#;

const FUNCTIONS: &str = r#"version = 1
listen = "127.0.0.1:8080"
metrics_listen = "127.0.0.1:9090"

[network]
bridge = "br0"
first = "10.9.0.2"
last = "10.9.0.9"

[functions.f]
rootfs = "."
command = ["/programs/function"]
env = { KEY = "value" }
cwd = "/tmp"
uid = 0
gid = 0
volumes = { "/data" = "etc" }
memory = "128m"
cpus = 1
scratch = "8m"
port = 8080
ready = "/echo/ready"
warm_up = 2
start_timeout = "4m"
fresh = false
concurrency = 2
max_instances = 3
queue = 4
max_body = "1k"
timeout = "4m"
idle = "1m"
"#;

#[test]
#[ignore = "long"]
fn a_snapshot_with_a_network_open_files_locks_and_two_vcpus() {
    let network = Network::create();
    let (container, counter) = Counter::in_container(Container::busybox(), "lock");
    let script = "echo kept >/dev/shm/note; nc -ll -p 7 -e cat & exec witness lock /count";
    let container = container.cpus(2).sh(script);
    let container = on_release(container.namespace("network", network.server_namespace()));
    let mut running = container.spawn();
    running.wait_for("ready");
    let connect = || network.as_client(|| TcpStream::connect((Network::SERVER, 7)));
    wait_until("the server", || connect().is_ok());
    let mut connection = BufReader::new(connect().unwrap());
    connection
        .get_ref()
        .set_read_timeout(Some(TIME_LIMIT))
        .unwrap();
    let mut assert_echoes = |text: &str| {
        let mut line = String::new();
        connection.get_mut().write_all(text.as_bytes()).unwrap();
        connection.read_line(&mut line).unwrap();
        assert_eq!(line, text);
    };
    assert_echoes("before\n");
    container.command(&["checkpoint"]).run().ok();
    let _ = running.wait();

    let container = container.runtime(Runtime::Runxc);
    let restored = container.command(&["restore", "--detach"]).run();
    restored.ok();
    assert!(
        restored.stderr.contains("cannot tell whether its files"),
        "{restored}"
    );
    counter.assert_goes_on();
    assert_echoes("after\n");
    assert!(File::open(&counter.0).unwrap().try_lock().is_err());
    assert_eq!(container.exec("nproc; cat /dev/shm/note").ok(), "2\nkept");
}

#[test]
#[ignore = "long"]
fn its_settings_and_its_kernel() {
    let dir = scratch();
    let (settings, kernels) = (dir.path().join("config.toml"), dir.path().to_str());
    fs::write(&settings, SETTINGS.replace("FOLDER", kernels.unwrap())).unwrap();
    let kernel = release().join("lib/runxc/kernels/default");
    std::os::unix::fs::symlink(kernel, dir.path().join("own")).unwrap();
    let facts = "ring; nproc; awk '/MemTotal/ { print int($2 / 102400) }' /proc/meminfo";
    let container = Container::busybox().install("ring").sh(facts);
    let container = on_release(container.set("/linux/resources", runxc_tests::json!({})));
    let run = |container: &Container| {
        container
            .command(&["run"])
            .env("RUNXC_CONFIG", &settings)
            .run()
    };
    assert_eq!(run(&container).ok(), "3\n2\n3");

    let container = container.runtime(Runtime::Runxc);
    assert_eq!(run(&container).ok(), "3\n2\n3");
    let container = container.annotation("io.runxc.mode", "ring0");
    assert_eq!(run(&container).ok(), "0\n2\n3");
    run(&container.annotation("io.runxc.abom", "on")).fails_with("io.runxc.abom");
}

#[test]
#[ignore = "long"]
fn its_functions_toml() {
    let (rootfs, network) = (Rootfs::busybox(), Namespace::create());
    rootfs.install("function");
    rootfs.write("functions.toml", FUNCTIONS);
    let mut check = std::process::Command::new(release().join("bin/runxc-fn"));
    check
        .arg("--check")
        .arg(rootfs.join("functions.toml"))
        .run()
        .ok();

    let bridge =
        "ip link add br0 type bridge; ip address add 10.9.0.1/24 dev br0; ip link set br0 up";
    network.command("sh").args(["-ec", bridge]).run().ok();
    let host = FunctionHost::with_config(network, rootfs, FUNCTIONS);
    assert_eq!(host.ok("/f/echo/hi"), "hi");
    assert_eq!(host.get("/metrics").status, 404);
}
