use std::fs;

use runxc_tests::{Run, SandboxHost, json, sh};

const CREATE: &str = "POST /v2/sandboxes";

#[test]
fn one_sandbox_is_bounded() {
    let host = SandboxHost::start(
        "",
        "memory = '64m'; scratch = '8m'; max_body = '64k'; max_output = '64k'",
    );
    let sandbox = host.create(json!({}));
    let fails_with = |script, cause| {
        let error = host.try_sh(&sandbox, script).unwrap_err();
        assert!(error.contains(cause), "{error}");
    };
    fails_with("exec /programs/function 200", "signal: 9");
    fails_with("dd if=/dev/zero of=/big bs=1M count=9", "No space left");
    fails_with("head -c 70000 /dev/zero", "max_output");
    assert_eq!(host.sh(&sandbox, "nproc"), "1");
    let send = |request, more: &str, body: &[u8]| {
        host.send(request, &(sandbox.headers() + more), body)
            .unwrap()
    };
    send("GET /files?path=/big", "", &[]).fails_with(413, "max_output");
    send("POST /files?path=/new", "", &[1; 60_000]).fails_with(507, "no space left");
    host.sh(&sandbox, "rm /big");
    send("POST /files?path=/new", "", &[1; 70_000]).fails_with(413, "max_body");
    sh("head -c 1M /dev/zero | gzip >$1")
        .arg(host.path("bomb"))
        .run()
        .ok();
    let bomb = fs::read(host.path("bomb")).unwrap();
    send("POST /files?path=/new", "Content-Encoding: gzip\r\n", &bomb).fails_with(413, "max_body");

    let watch = b"\0\0\0\0\x0f{\"path\":\"/tmp\"}";
    let watch = || {
        send(
            "POST /filesystem.Filesystem/WatchDir",
            "Content-Type: application/connect+json\r\n",
            watch,
        )
    };
    let held = Vec::from_iter((0..128).map(|_| watch()));
    assert!(held.iter().all(|reply| reply.status == 200));
    watch().fails_with(429, "128 requests");
}

#[test]
fn all_sandboxes_together_are_bounded() {
    let limits = "max_sandboxes = 3; max_running = 2; max_disk = '24m'; max_memory = '1g'; max_cpus = 1; max_timeout = '1h'";
    let host = SandboxHost::start(limits, "");
    host.control(CREATE, json!({"timeout": 3601}))
        .fails_with(400, "max_timeout");
    let (small, large) = (host.create(json!({})), host.create(json!({})));
    host.control(CREATE, json!({}))
        .fails_with(429, "max_running");
    host.ask(&small, "fork", json!({}))
        .fails_with(429, "max_running");
    let mut budget = sh(
        r#"pid=$1; set -- $(find /sys/fs/cgroup -name "runxc-budget-$pid")
        for dir; do cat $dir/memory.max $dir/memory.limit_in_bytes $dir/cpu.max $dir/cpu.cfs_quota_us 2>/dev/null || :; done"#,
    );
    let budget = budget.arg(host.process.pid().to_string()).run().ok();
    assert!(
        budget.contains("1073741824") && budget.contains("100000") && !budget.contains("max"),
        "{budget}"
    );

    host.sh(&large, "yes | head -c 30m >/big");
    host.ask(&large, "pause", json!({}))
        .fails_with(429, "max_disk");
    assert_eq!(
        (host.sh(&large, "echo alive"), host.stored("layers")),
        ("alive".into(), 0)
    );
    host.ask(&small, "pause", json!({})).text(204);
    let third = host.create(json!({}));
    host.control(CREATE, json!({}))
        .fails_with(429, "max_sandboxes");
    host.ask(&small, "connect", json!({}))
        .fails_with(429, "max_running");
    host.kill(&third);
    host.ask(&small, "connect", json!({})).text(201);
}

#[test]
fn no_sandbox_starts_when_the_memory_is_nearly_used() {
    let host = SandboxHost::start("max_memory = '400m'", "");
    let (mut all, fill) = (Vec::new(), "exec /programs/function 15");
    let refusal = loop {
        let reply = host.control(CREATE, json!({}));
        if reply.status != 201 {
            break reply;
        }
        let sandbox = runxc_tests::Sandbox::of(&reply.json(201));
        assert_eq!(
            host.start_command(&sandbox, fill)
                .unwrap()
                .output()
                .unwrap(),
            "listening\n"
        );
        all.push(sandbox);
        assert!(all.len() < 27);
    };
    refusal.fails_with(429, "max_memory");
    all.iter().for_each(|sandbox| host.kill(sandbox));
    host.create(json!({}));
}
