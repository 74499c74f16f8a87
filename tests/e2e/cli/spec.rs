//! `spec` writes a configuration that runs, with no privilege at all if asked.

use std::fs;
use std::os::unix::fs::MetadataExt;

use runxc_tests::{Container, Run, Value, json, sh, skip};

#[test]
fn features_and_version_need_no_container() {
    let container = Container::busybox();
    let features = container.cli().arg("features").run().json();
    assert!(
        features["hooks"]
            .as_array()
            .unwrap()
            .contains(&json!("createRuntime"))
    );
    assert!(
        container
            .cli()
            .arg("--version")
            .run()
            .ok()
            .starts_with("runxc version ")
    );
    container.cli().arg("spec").run().fails_with("exists");
}

#[test]
fn a_rootless_spec_runs_as_an_ordinary_user() {
    if fs::metadata("/dev/kvm").unwrap().mode() & 0o006 != 0o006 {
        skip!("/dev/kvm is not open to every user");
    }
    let container = Container::busybox();
    let bundle = runxc_tests::scratch();
    // The user may be unable to reach the checkout.
    sh(
        r#"mkdir "$1/prefix"; cp -r "$(dirname "$(command -v runxc)")"/../lib "$1/prefix"
          install -D "$(command -v runxc)" "$1/prefix/bin/runxc"; chown -R 4242:4242 "$1" "$2""#,
    )
    .args([bundle.path(), container.rootfs.path()])
    .run()
    .ok();
    let as_user = |words: &str| {
        let user = "setpriv --reuid=4242 --regid=4242 --clear-groups";
        sh(&format!(
            "exec {user} prefix/bin/runxc --root=state {words}"
        ))
        .current_dir(&bundle)
        .env("XDG_RUNTIME_DIR", bundle.path())
        .run()
    };
    as_user("spec --rootless").ok();

    let path = bundle.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["root"] = json!({"path": container.rootfs.path()});
    config["process"]["args"] = json!(["sh", "-ec", "touch /made; test -t 0; stat -c %u /made"]);
    config["linux"]["resources"]["cpu"] = json!({"quota": 100_000});
    fs::write(path, config.to_string()).unwrap();
    assert_eq!(as_user("run demo").ok().trim(), "0");
    assert_eq!(
        fs::metadata(container.rootfs.join("made")).unwrap().uid(),
        4242
    );
    let templates = as_user("template list --format=json").json();
    let template = fs::metadata(templates[0]["path"].as_str().unwrap()).unwrap();
    assert_eq!((template.uid(), template.mode() & 0o777), (4242, 0o400));
}
