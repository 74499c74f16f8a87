//! Each engine runs a web server, serves it on a published port, execs into it and stops it.

use std::time::Duration;

use runxc_tests::{Run, checkout, is_installed, missing, prepared, scratch, sh, skip};

fn serve(engine: &str, user: &str) {
    if !runxc_tests::is_in_testbed() {
        skip!("it starts engines and adds a user, so it runs only in the testbed");
    }
    let installed = match engine {
        "podman5" => prepared("engines").join("podman5").exists(),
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
            .arg(checkout().join("tests/e2e/engines/web_server.sh"))
            .args([engine, user])
            .arg(dir.path())
            .current_dir(checkout())
            .run_within(Duration::from_secs(1200));
    println!("{}", output.ok());
}

macro_rules! cases {
    ($($name:ident: $engine:literal as $user:literal,)+) => {$(
        #[test]
        #[ignore = "long"]
        fn $name() {
            serve($engine, $user);
        }
    )+};
}

cases! {
    podman_4: "podman" as "root",
    podman_4_rootless: "podman" as "user",
    podman_5: "podman5" as "root",
    podman_5_rootless: "podman5" as "user",
    docker: "docker" as "root",
}
