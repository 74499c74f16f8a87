use std::path::Path;

use runxc_tests::{Container, FunctionHost, Namespace, Rootfs, Run, sh, wait_until};

fn signal(host: &FunctionHost, name: &str) {
    let pid = host.process.pid().to_string();
    sh("kill -s $1 $2").args([name, &pid]).run().ok();
}

#[test]
fn sigterm_lets_requests_finish() {
    let mut host = FunctionHost::start(&[("f", "")]);
    let (nurseries, mut client) = (host.nurseries(), host.connect().unwrap());
    client.send("GET /f/sleep/3 HTTP/1.1\r\n\r\n");
    host.process.wait_for("sleeping");
    assert_ne!(FunctionHost::cgroups(&nurseries), "");
    signal(&host, "TERM");
    host.process.wait_for("draining");
    assert!(host.connect().is_err());
    assert_eq!(client.answer().status, 200);
    host.process.wait().ok();
    assert_eq!(FunctionHost::cgroups(&nurseries), "");
}

#[test]
fn a_bundle_serves_and_a_killed_host_leaves_nothing() {
    let container = Container::busybox().program(&["function"]);
    container.cli();
    let config = format!(
        "[functions.f]\nbundle = {:?}\ntimeout = '4m'",
        container.bundle()
    );
    let host = FunctionHost::with_config(Namespace::create(), Rootfs::system(), &config);
    assert_eq!(host.ok("/f/echo/hi"), "hi");
    let all = [host.nurseries(), host.monitors()].concat();
    signal(&host, "KILL");
    let exists = |pid| Path::new(&format!("/proc/{pid}/cwd")).exists();
    wait_until("its processes to end", || !all.iter().any(exists));
    assert_eq!(FunctionHost::cgroups(&all), "");
}

#[test]
fn a_function_that_cannot_start_is_named_with_the_cause() {
    let (rootfs, network) = (Rootfs::busybox(), Namespace::create());
    for (keys, cause) in [
        (
            "command = ['missing']",
            "function f did not start: unable to start",
        ),
        ("command = ['false']", "its command exited with status 1"),
        (
            "command = ['sleep', '1d']\nstart_timeout = '1s'",
            "not ready within 1s",
        ),
        (
            "command = ['true']\nvolumes = {'/v' = 'gone'}",
            "f.toml, line 1: cannot use",
        ),
    ] {
        rootfs.write("f.toml", format!("[functions.f]\nrootfs = '.'\n{keys}"));
        let mut command = network.command("runxc-fn");
        command.arg(rootfs.join("f.toml")).run().fails_with(cause);
    }
}
