//! `check` and `create` give the same advice on a host that cannot run a VM.

use std::fs;

use runxc_tests::{Container, Run, sh};

#[test]
fn a_host_without_kvm_is_told_so() {
    let container = Container::busybox();
    let [plain, report] = [&["check"][..], &["check", "--report"]]
        .map(|words| container.cli().args(words).run().ok());
    assert!(
        report.ends_with(&plain) && report.contains("/proc/version: Linux"),
        "{report}"
    );
    let without_kvm = |words: &[&str]| {
        let script = r#"mount -t tmpfs empty /dev; exec runxc --root=state "$@""#;
        let mut command = sh(r#"exec unshare --mount sh -ec "$@""#);
        command
            .args([script, "sh"])
            .args(words)
            .current_dir(container.bundle())
            .run()
    };
    let advice = without_kvm(&["check"]);
    advice.fails_with("/dev/kvm");
    // Podman would report that as a command which is missing from the image.
    assert!(!advice.stderr.to_lowercase().contains("no such file"));
    without_kvm(&["create", "demo"]).fails_with(&advice.stderr);
    assert_eq!(
        fs::read_dir(container.bundle().join("state"))
            .unwrap()
            .count(),
        0
    );
}
