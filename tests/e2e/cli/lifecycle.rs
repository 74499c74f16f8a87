//! One container through every verb.

use std::fs;

use runxc_tests::{Container, Run, Runtime, json, on_both, wait_until};

on_both!(every_verb, a_failed_create_leaves_nothing);

fn every_verb(runtime: Runtime) {
    let script = "trap 'echo got USR1' USR1; sleep 999 & echo started; while :; do wait || :; done";
    let container = Container::busybox()
        .runtime(runtime)
        .memory_mib(128)
        .annotation("a", "b")
        .sh(script);
    let verb = |words: &[&str]| container.command(words).run();
    let status = || container.state()["status"].clone();

    let pid_file = container.bundle().join("pid");
    let mut output = container.command(&["create", "--pid-file", "pid"]).start();
    output.wait().ok();
    let state = container.state();
    assert_eq!(state["status"], "created");
    assert_eq!(
        state["pid"].to_string(),
        fs::read_to_string(pid_file).unwrap()
    );
    assert_eq!(state["bundle"], json!(container.bundle()));
    assert_eq!(state["annotations"], json!({"a": "b"}));
    assert_eq!(output.stdout(), "");
    verb(&["create"]).fails_with("exists");

    verb(&["start"]).ok();
    wait_until("the command's output", || {
        output.stdout().contains("started")
    });
    verb(&["start"]).fails_with("running");
    verb(&["delete"]).fails_with("running");
    let list = container.cli().args(["list", "--format=json"]).run().json();
    assert_eq!(
        (&list[0]["id"], &list[0]["status"]),
        (&json!(container.id), &json!("running"))
    );
    assert!(verb(&["ps"]).ok().contains("sleep 999"));
    assert!(
        verb(&["ps", "--format=json"])
            .json()
            .as_array()
            .unwrap()
            .contains(&state["pid"])
    );

    let mut exec =
        container.command(&["exec", "--cwd=/tmp", "-e", "A=1 2", "-u", "7:8", "-g", "9"]);
    let seen = exec
        .args(["sh", "-c", "echo $PWD $A $(id -u) $(id -G); exit 5"])
        .run();
    assert_eq!(seen.exits_with(5), "/tmp 1 2 7 8 9");
    let missing = container.command(&["exec"]).arg("nosuch").run();
    missing.exits_with(255);
    missing.fails_with("executable file not found");

    verb(&["update", "--memory=96m", "--pids-limit=50"]).ok();
    verb(&["pause"]).ok();
    assert_eq!(status(), "paused");
    container
        .command(&["exec"])
        .arg("true")
        .run()
        .fails_with("paused");
    let stats = verb(&["events", "--stats"]).json();
    assert_eq!(stats["data"]["memory"]["usage"]["limit"], 96 << 20);
    assert_eq!(stats["data"]["pids"], json!({"current": 2, "limit": 50}));
    container.kill("USR1");
    assert!(!output.stdout().contains("got"));
    if status() == "paused" {
        verb(&["resume"]).ok();
    }
    wait_until("the held signal", || output.stdout().contains("got USR1"));

    container.command(&["kill", "--all"]).arg("KILL").run().ok();
    wait_until("the container to stop", || status() == "stopped");
    assert_eq!(container.state()["pid"], 0);
    verb(&["kill"]).fails_with("container not running");
    verb(&["delete"]).ok();
    verb(&["state"]).fails_with("does not exist");
    verb(&["delete"]).fails_with("does not exist");
    verb(&["delete", "--force"]).ok();
}

fn a_failed_create_leaves_nothing(runtime: Runtime) {
    let container = Container::busybox().runtime(runtime).args(&["nosuch"]);
    let create = ["--log=log", "--log-format=json", "create"];
    container
        .command(&create)
        .run()
        .fails_with("executable file not found");

    let log = fs::read_to_string(container.bundle().join("log")).unwrap();
    let last: runxc_tests::Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    assert_eq!(last["level"], "error");
    assert!(
        last["msg"]
            .as_str()
            .unwrap()
            .contains("executable file not found")
    );
    assert_eq!(container.cli().args(["list", "-q"]).run().ok(), "");
    assert!(
        !std::path::Path::new("/sys/fs/cgroup")
            .join(&container.id)
            .exists()
    );
}
