//! Hooks run in order, each in its place and with the container's state.

use std::fs;

use runxc_tests::{Container, Run, Runtime, Value, json, on_both};

on_both!(all_stages, failure_and_timeout_end_the_container);

fn hook(script: &str) -> Value {
    json!([{"path": "/bin/sh", "args": ["sh", "-ec", script], "env": ["PATH=/bin:/usr/bin", "WORD=hook"]}])
}

fn all_stages(runtime: Runtime) {
    let mut container = Container::busybox()
        .runtime(runtime)
        .sh("test -s /startContainer");
    let dir = container.rootfs.path().to_owned();
    let on_host = [
        "prestart",
        "createRuntime",
        "createContainer",
        "poststart",
        "poststop",
    ];
    for (stage, root) in on_host
        .map(|stage| (stage, dir.to_str().unwrap()))
        .into_iter()
        .chain([("startContainer", "")])
    {
        let script = format!(
            "cat >{root}/{stage}; echo $WORD {stage} $(readlink /proc/self/ns/uts) >>{root}/order"
        );
        container = container.set(&format!("/hooks/{stage}"), hook(&script));
    }
    container.run().ok();

    let order = fs::read_to_string(dir.join("order")).unwrap();
    let host = fs::read_link("/proc/self/ns/uts").unwrap();
    let places = order.lines().map(|line| {
        let (name, namespace) = line.strip_prefix("hook ").unwrap().split_once(' ').unwrap();
        (name, host.as_os_str() == namespace)
    });
    let mut places: Vec<_> = places.collect();
    // runc runs poststart without waiting for startContainer.
    places[3..5].sort();
    let expected = [
        ("prestart", true),
        ("createRuntime", true),
        ("createContainer", false),
        ("poststart", true),
        ("startContainer", false),
        ("poststop", true),
    ];
    assert_eq!(places, expected);
    for (stage, status) in [
        ("createRuntime", "creating"),
        ("startContainer", "created"),
        ("poststop", "stopped"),
    ] {
        let state: Value = serde_json::from_slice(&fs::read(dir.join(stage)).unwrap()).unwrap();
        assert_eq!(
            (&state["id"], &state["status"]),
            (&json!(container.id), &json!(status))
        );
    }
}

fn failure_and_timeout_end_the_container(runtime: Runtime) {
    let container = Container::busybox().runtime(runtime);
    let container = container.set("/hooks/createRuntime", hook("echo no GPU >&2; exit 1"));
    container.run().fails_with("no GPU");

    let mut slow = hook("exec sleep 999");
    slow[0]["timeout"] = json!(1);
    let container = container.set("/hooks/createRuntime", slow);
    container.run().fails_with("timeout");
    container
        .command(&["state"])
        .run()
        .fails_with("does not exist");
}
