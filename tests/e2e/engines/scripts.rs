//! Runs this directory's scripts on each engine, as each kind of user and with each cgroup driver.

use std::time::Duration;

use runxc_tests::{Run, checkout, is_installed, missing, prepared, scratch, sh, skip};

fn run(script: &str, [engine, user, driver]: [&str; 3]) {
    if !runxc_tests::is_in_testbed() {
        skip!("it starts engines and adds a user, so it runs only in the testbed");
    }
    let is_prepared = |name| prepared("engines").join(name).exists();
    let installed = match engine {
        "podman5" => is_prepared("podman5") && is_prepared("newer"),
        "docker28" => is_prepared("newer"),
        "docker" => is_installed("dockerd"),
        _ => true,
    };
    if !installed {
        missing!("{engine} is not installed; see tests/e2e/engines/prepare.sh and packages");
    }
    let dir = scratch();
    // Whatever the engine starts or mounts ends with these namespaces.
    let output =
        sh(r#"exec unshare --mount --net --pid --fork --kill-child --mount-proc bash "$@""#)
            .arg("tests/e2e/engines/start_engine.sh")
            .arg(format!("tests/e2e/engines/{script}.sh"))
            .args([engine, user, driver])
            .arg(dir.path())
            .current_dir(checkout())
            .run_within(Duration::from_secs(1200));
    println!("{}", output.ok());
}

macro_rules! cases {
    ($($name:ident: $script:literal on $setting:expr,)+) => {$(
        #[test]
        #[ignore = "long"]
        fn $name() {
            run($script, $setting);
        }
    )+};
}

cases! {
    podman_4: "web_server" on ["podman", "root", "cgroupfs"],
    podman_4_rootless: "web_server" on ["podman", "user", "cgroupfs"],
    podman_5: "web_server" on ["podman5", "root", "cgroupfs"],
    podman_5_rootless: "web_server" on ["podman5", "user", "cgroupfs"],
    podman_5_systemd: "web_server" on ["podman5", "root", "systemd"],
    podman_5_quadlet: "quadlet" on ["podman5", "root", "systemd"],
    docker_20: "web_server" on ["docker", "root", "cgroupfs"],
    docker_28: "web_server" on ["docker28", "root", "cgroupfs"],
    docker_28_compose: "compose" on ["docker28", "root", "systemd"],
}
