//! A configuration that cannot be honoured gets an error that names the field, before anything is
//! made. The unit tests have many more cases.

use std::fs;

use runxc_tests::{Container, Run, json};

#[test]
fn errors_name_the_field_and_leave_nothing() {
    let mut container = Container::busybox();
    let good = container.config.clone();
    let cases = [
        ("/process/user/uid", json!("root"), "process.user.uid"),
        ("/hostname", json!("x".repeat(9 << 20)), "limit of 8 MiB"),
        (
            "/annotations",
            json!({"io.runxc.speed": "1"}),
            "io.runxc.speed",
        ),
        (
            "/annotations",
            json!({"io.runxc.kernel": "absent"}),
            "\"absent\" is not installed",
        ),
        (
            "/linux/namespaces",
            json!([{"type": "pid"}]),
            "--network host",
        ),
        (
            "/linux/cgroupsPath",
            json!("/a/../../b"),
            "linux.cgroupsPath",
        ),
        ("/process/terminal", json!(true), "--console-socket"),
    ];
    for (path, value, expected) in cases {
        container.config = good.clone();
        container = container.set(path, value);
        container.command(&["create"]).run().fails_with(expected);
        let states = fs::read_dir(container.bundle().join("state"));
        assert_eq!(states.map_or(0, Iterator::count), 0, "{path}");
    }

    let mut create = container.command(&["create"]);
    fs::write(container.bundle().join("config.json"), "{\"process\": {").unwrap();
    create.run().fails_with("config.json");
}
