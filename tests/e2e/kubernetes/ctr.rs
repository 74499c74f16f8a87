use std::fs;

use runxc_tests::{Containerd, Run, sh, unique_name, wait_until};

const RUNTIME: &str = "--runtime=io.containerd.runxc.v2";
const IMAGE: &str = Containerd::IMAGE;

#[test]
fn run_carries_streams_and_the_status() {
    let (node, id) = (Containerd::start(), unique_name());
    let run = |options: &[&str], command: &[&str]| {
        node.ctr(
            &[
                &["run", "--rm", "--cpus=1", RUNTIME],
                options,
                &[IMAGE, &id],
                command,
            ]
            .concat(),
        )
    };
    let script = "grep -c calls_direct /proc/xlibos/stats; read -r line; echo $line >&2; exit 7";
    let output = run(&[], &["sh", "-c", script]).run_with_input("input\n");
    assert_eq!(output.exits_with(7), "1");
    output.fails_with("input");
    run(&[], &["missing"])
        .run()
        .fails_with("executable file not found");
    run(&["--net-host"], &["true"])
        .run()
        .fails_with("cannot share the host's network");

    let resized = "until [ \"$(stty size)\" = '33 77' ]; do sleep 1; done; tty";
    let inner = run(&["--tty"], &["sh", "-c", resized]);
    let inner = format!("stty rows 33 cols 77; {inner:?}").replace('$', "\\$");
    let mut terminal = sh(r#"exec script --quiet --return --command "$1" /dev/null"#);
    let mut terminal = terminal.arg(inner).start();
    terminal.wait_for("/dev/pts/0");
    wait_until("its end", || terminal.has_ended());
    terminal.wait().ok();
    runxc_tests::cri::assert_gone(&node, &[&id]);
}

#[test]
fn a_task_answers_the_rest_of_the_api() {
    let (node, id) = (Containerd::start(), unique_name());
    let events = node.ctr(&["events"]).start();
    let log = format!("--log-uri=file://{}", node.path("log").display());
    let start = ["run", "--detach", "--cpus=1", RUNTIME, &log, IMAGE, &id];
    let script = ["sh", "-c", "echo kept | tee /dev/shm/note; exec sleep 1d"];
    node.ctr(&start).args(script).run().ok();
    wait_until("the log", || {
        fs::read(node.path("log")).unwrap() == b"kept\n"
    });
    let task = |words: &[&str]| node.ctr(&[&["tasks"], words, &[&id]].concat()).run();
    let exec = |id: &str, script: &str| {
        node.ctr(&["tasks", "exec", "--exec-id=e", id, "sh", "-c", script])
    };
    let list = || node.ctr(&["tasks", "list"]).run().ok();

    let mut counter = exec(&id, "echo up; wc -c; exit 4").start();
    // ctr passes the end of its input on only once the process has started.
    counter.wait_for("up");
    assert_eq!(task(&["ps"]).ok().lines().count(), 3);
    std::io::Write::write_all(&mut counter.take_stdin(), &[0; 300_000]).unwrap();
    assert_eq!(counter.wait().exits_with(4), "up\n300000");
    let mut sleeper = exec(&id, "echo up; exec sleep 1d").start();
    sleeper.wait_for("up");
    task(&["kill", "--exec-id=e"]).ok();
    sleeper.wait().exits_with(143);

    task(&["pause"]).ok();
    assert!(list().contains("PAUSED"));
    assert_eq!(
        task(&["metrics", "--format=json"]).json()["pids"]["current"],
        1
    );
    task(&["resume"]).ok();
    task(&["delete"]).fails_with("running");

    let image = unique_name();
    let checkpoint = [
        "containers",
        "checkpoint",
        "--task",
        "--rw",
        "--image",
        &id,
        &image,
    ];
    node.ctr(&checkpoint).run().ok();
    assert_eq!(exec(&id, "rm /dev/shm/note").run().ok(), "");
    task(&["kill", "--signal=KILL"]).ok();
    wait_until("its end", || list().contains("STOPPED"));
    assert!(task(&["delete"]).stderr.contains("code 137"));
    node.ctr(&["containers", "delete", &id]).run().ok();
    let restore = ["containers", "restore", "--live", "--rw", &id, &image];
    node.ctr(&restore).run().ok();
    assert_eq!(exec(&id, "cat /dev/shm/note").run().ok(), "kept");

    let topics = "create start exec-added exec-started exit exec-added exec-started exit \
                  paused resumed";
    wait_until("the events", || events.stdout().contains("/tasks/delete"));
    let events = events.stdout();
    let seen = events
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("/tasks/"));
    assert!(
        Vec::from_iter(seen).join(" ").starts_with(topics),
        "{events}"
    );
}

#[test]
fn the_shim_tells_containerd_its_features() {
    let info = sh("containerd-shim-runxc-v2 -info </dev/null | tr -cd '[:print:]'")
        .run()
        .ok();
    let (_, features) = info
        .split_once("runtime-spec/1/features/Features")
        .expect(&info);
    let features: runxc_tests::Value = features[features.find("{\"").unwrap()..].parse().unwrap();
    assert!(
        features["mountOptions"]
            .as_array()
            .unwrap()
            .contains(&"rro".into())
    );
}

#[test]
fn a_newer_logging_program_must_say_that_it_is_ready() {
    let (node, id) = (Containerd::start(), unique_name());
    let logger = node.path("logger");
    let write = r#"printf '#!/bin/sh\n[ "$1" = good ] || exit\necho >&5; exec cat <&3 >"$0.out"' >$1
        chmod +x $1"#;
    sh(write).arg(&logger).run().ok();
    let run = |argument| {
        let log = format!("--log-uri=binary-v2://{}?{argument}", logger.display());
        let id = format!("{id}-{argument}");
        node.ctr(&[
            "run", "--detach", "--cpus=1", RUNTIME, &log, IMAGE, &id, "echo", "kept",
        ])
        .run()
    };
    run("bad").fails_with("ended before it was ready");
    run("good").ok();
    wait_until("the log", || {
        fs::read(node.path("logger.out")).is_ok_and(|log| log == b"kept\n")
    });
}
