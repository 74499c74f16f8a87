//! Each way of installing runxc gives a clean Debian, with no checkout and no Rust, a runtime.

use std::time::Duration;

use runxc_tests::{Run, checkout, missing, prepared, program, scratch, sh};

fn install(how: &str) {
    let inputs = prepared("install");
    if !inputs.join("debian/usr/bin/podman").exists() {
        missing!("making a clean Debian root takes mmdebstrap, and root's rights");
    }
    let work = scratch();
    let output = sh(r#"exec unshare --mount --net --pid --fork --kill-child bash "$@""#)
        .arg(checkout().join("tests/e2e/install/clean_root.sh"))
        .arg(how)
        .args([&inputs, &program("ring"), work.path()])
        .current_dir(checkout())
        .run_within(Duration::from_secs(900));
    assert!(output.ok().ends_with("done"), "{output}");
}

#[test]
#[ignore = "long"]
fn from_the_debian_package() {
    install("deb");
}

#[test]
#[ignore = "long"]
fn from_the_tarball() {
    install("tarball");
}

#[test]
#[ignore = "long"]
fn from_the_rpm() {
    install("rpm");
}

#[test]
#[ignore = "long"]
fn as_the_daemon_set_does() {
    install("node");
}

#[test]
#[ignore = "long"]
fn with_cargo() {
    install("cargo");
}
