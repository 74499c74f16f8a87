//! Clones stay within `max_instances` and within the host program's cgroup, and lose no store.

use std::fs;
use std::path::Path;

use runxc_tests::{
    Container, FunctionHost, Namespace, Rootfs, Run, scratch, sh, signal, skip, unique_name,
    wait_until,
};
use rustix::process::Signal;

#[test]
fn an_abandoned_clone_counts_until_it_has_gone() {
    let mut host = FunctionHost::start(&[("f", "max_instances = 1; concurrency = 2")]);
    let begin = |host: &FunctionHost, path: &str| {
        let mut client = host.connect().unwrap();
        client.send(&format!("GET /f/{path} HTTP/1.1\r\n\r\n"));
        client
    };
    let (stays, leaves) = (begin(&host, "sleep/998"), begin(&host, "sleep/999"));
    host.process.wait_for("sleeping 998");
    host.process.wait_for("sleeping 999");
    drop(leaves);
    let mut next = begin(&host, "echo/next");
    for _ in 0..20 {
        drop(begin(&host, "echo/impatient"));
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(host.monitors().len(), 1);
    }
    assert_eq!(host.metric("instances{function=\"f\""), 1.0);
    drop(stays);
    assert_eq!(next.answer().body, "next");
}

#[test]
fn a_limit_on_the_service_bounds_its_clones() {
    if !Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        skip!("this host has cgroup v1");
    }
    let (rootfs, service) = (Rootfs::busybox(), unique_name());
    let cgroup = Path::new("/sys/fs/cgroup").join(&service);
    rootfs.install("function");
    let function = "rootfs = '.'\ncommand = ['/programs/function']\ntimeout = '4m'\n";
    rootfs.write(
        "f.toml",
        format!("[functions.a]\n{function}[functions.b]\n{function}"),
    );
    let network = Namespace::create();
    let mut command = network.command("sh");
    command.args([
        "-ec",
        "mkdir $1; echo $$ >$1/cgroup.procs; exec runxc-fn $2",
        "sh",
    ]);
    let mut process = command.args([&cgroup, &rootfs.join("f.toml")]).start();
    process.wait_for("listening on");
    let mut host = FunctionHost {
        process,
        network,
        rootfs,
    };
    assert_eq!(host.ok("/a/echo/hi"), "hi");

    let [monitor] = host.monitors()[..] else {
        panic!("there is not one clone");
    };
    let own = fs::read_to_string(format!("/proc/{monitor}/cgroup")).unwrap();
    let own = own.trim().strip_prefix("0::/").unwrap();
    assert!(own.starts_with(&format!("{service}/")), "{own}");
    let limit = fs::read_to_string(format!("/sys/fs/cgroup/{own}/memory.max")).unwrap();
    assert!((256 << 20..512 << 20).contains(&limit.trim().parse::<u64>().unwrap()));

    signal(host.process.pid(), Signal::TERM);
    host.process.wait().ok();
    let left = sh("cat $1/cgroup.subtree_control; find $1 -mindepth 1 -type d")
        .arg(&cgroup)
        .run();
    assert_eq!(left.ok(), "");
    wait_until("its processes to go", || fs::remove_dir(&cgroup).is_ok());
}

#[test]
fn a_clone_s_stores_reach_a_volume_and_its_crash_is_told() {
    let volume = scratch();
    let file = volume.path().join("mapped");
    fs::write(&file, "....").unwrap();
    let container = Container::busybox().program(&["function"]);
    let container = container.bind(&volume, "/volume", "rw");
    container.cli();
    let function = format!("bundle = {:?}\ntimeout = '4m'\n", container.bundle());
    let config = format!("[functions.kept]\n{function}[functions.once]\nfresh = true\n{function}");
    let mut host = FunctionHost::with_config(Namespace::create(), Rootfs::system(), &config);
    host.ok("/once/store/once");
    wait_until("the clone to end", || host.monitors().is_empty());
    assert_eq!(fs::read_to_string(&file).unwrap(), "once");

    host.ok("/kept/echo/hi");
    signal(host.monitors()[0], Signal::SYS);
    host.process.wait_for("monitor was killed by SIGSYS");

    host.ok("/kept/store/kept");
    signal(host.process.pid(), Signal::TERM);
    host.process.wait().ok();
    assert_eq!(fs::read_to_string(&file).unwrap(), "kept");
}
