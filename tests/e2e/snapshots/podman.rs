use runxc_tests::{Podman, Run, Runtime, scratch, sh, wait_until};

#[test]
fn redis_keeps_its_data_through_checkpoint_and_export() {
    let (podman, dir) = (Podman(Runtime::Runxc), scratch());
    let start = "ln -s usr/lib /lib; ln -s usr/lib64 /lib64
        exec /usr/bin/redis-server --save '' --dir /tmp";
    let redis = podman.detach(&[
        "--network=bridge",
        "--volume=/usr:/usr:ro",
        "busybox",
        "/bin/sh",
        "-c",
        start,
    ]);
    let ask = |command: &str| redis.exec(&format!("/usr/bin/redis-cli {command}"));
    wait_until("redis", || ask("set first 41").stdout == "OK\n");

    redis.command(&["container", "checkpoint"]).run().ok();
    assert_eq!(redis.inspect("{{.State.Status}}"), "exited");
    redis.command(&["container", "restore"]).run().ok();
    assert_eq!(ask("incr first").ok(), "42");

    let archive = dir.path().join("redis.tar");
    let mut export = redis.command(&["container", "checkpoint", "--compress=none"]);
    export.arg("--export").arg(&archive).run().ok();
    redis.command(&["rm"]).run().ok();
    let mut import = podman.command(&["container", "restore", "--import"]);
    import.arg(&archive).run().ok();
    assert_eq!(ask("incr first").ok(), "43");

    // Protected mode turns a stranger away, which shows that the network is back.
    let address = redis.inspect("{{.NetworkSettings.IPAddress}}");
    let answer = sh("redis-cli -h $1 ping").arg(address).run().stdout;
    assert!(
        answer.contains("DENIED") || answer.contains("PONG"),
        "{answer}"
    );
}
