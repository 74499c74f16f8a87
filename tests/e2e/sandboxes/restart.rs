//! What is left when runxc-fn ends, or is killed.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use runxc_tests::{FunctionHost, Sandbox, SandboxHost, is_full, json, signal, wait_until};
use rustix::process::Signal;

use super::{count, start_counter};

fn end(host: &mut SandboxHost) {
    signal(host.process.pid(), Signal::TERM);
    host.process.wait().ok();
}

#[test]
#[ignore = "long"]
fn sandboxes_outlive_a_restart_and_a_change_of_their_template() {
    let mut host = SandboxHost::start("", "env = {V = 'old'}");
    let (running, paused) = (host.create(json!({})), host.create(json!({})));
    for sandbox in [&running, &paused] {
        start_counter(&host, sandbox);
        assert_eq!(count(&host, sandbox), 1);
    }
    host.ask(&paused, "pause", json!({})).text(204);
    end(&mut host);
    let config = fs::read_to_string(host.path("fn.toml")).unwrap();
    fs::write(host.path("fn.toml"), config.replace("'old'", "'new'")).unwrap();
    host.start_again();
    assert_eq!(host.stored("snapshots"), 2);
    assert_eq!(count(&host, &running), 2);
    host.ask(&paused, "connect", json!({})).text(201);
    assert_eq!(
        (count(&host, &paused), host.sh(&paused, "echo $V")),
        (2, "old".into())
    );
    [running, paused]
        .iter()
        .for_each(|sandbox| host.kill(sandbox));
    assert_eq!((host.stored("snapshots"), host.nurseries().len()), (1, 1));

    let damaged = host.create(json!({}));
    assert_eq!(host.sh(&damaged, "echo $V"), "new");
    end(&mut host);
    let layer = fs::read_dir(host.path("state/layers"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let layer = fs::File::options().write(true).open(layer.path()).unwrap();
    layer.write_all_at(b"damage", 9000).unwrap();
    host.start_again();
    assert!(
        host.try_sh(&damaged, "true")
            .unwrap_err()
            .contains("corrupt")
    );
}

/// Each round leaves a higher number in the sandbox's memory and in a file, and is then paused.
fn work(host: &SandboxHost, sandbox: &Sandbox, paused_at: &AtomicU32) -> Option<()> {
    let ask = |route| {
        host.try_control(
            &format!("POST /sandboxes/{}/{route}", sandbox.id),
            json!({}),
        )
        .ok()
    };
    loop {
        assert!(ask("connect")?.status < 300);
        let text = host
            .try_sh(sandbox, "wget -qO- 127.0.0.1:8080/visit")
            .ok()?;
        ask("fork")?;
        assert_eq!(ask("pause")?.status, 204);
        paused_at.store(text.split(' ').next()?.parse().unwrap(), Relaxed);
    }
}

#[test]
#[ignore = "long"]
fn after_kill_9_at_random_moments_paused_sandboxes_are_whole_and_nothing_else_is_left() {
    let mut host = SandboxHost::start("", "");
    let (sandbox, paused_at) = (host.create(json!({})), AtomicU32::new(0));
    start_counter(&host, &sandbox);
    let sum = host.sh(&sandbox, "head -c 2m /dev/urandom >/data; md5sum /data");
    host.ask(&sandbox, "pause", json!({})).text(204);
    let mut seed = 1_u64;
    for _ in 0..if is_full() { 30 } else { 5 } {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let nurseries = host.nurseries();
        let all = thread::scope(|scope| {
            scope.spawn(|| work(&host, &sandbox, &paused_at));
            sleep(Duration::from_millis((seed >> 33) % 4000));
            let all = [host.processes(), nurseries.clone()].concat();
            signal(host.process.pid(), Signal::KILL);
            all
        });
        let exists = |pid| Path::new(&format!("/proc/{pid}/cwd")).exists();
        wait_until("its processes to end", || !all.iter().any(exists));
        assert_eq!(FunctionHost::cgroups(&nurseries), "");
        drop(host.process.wait());
        host.start_again();

        assert!(matches!(&host.list()[..], [only] if only["state"] == "paused"));
        assert_eq!([host.stored("sandboxes"), host.stored("snapshots")], [1, 1]);
        assert!(host.stored("layers") <= 3);
        host.ask(&sandbox, "connect", json!({})).text(201);
        // One more pause may have been stored without an answer.
        let now = count(&host, &sandbox);
        assert!((1..=2).contains(&(now - paused_at.swap(now, Relaxed))));
        assert_eq!(host.sh(&sandbox, "md5sum /data"), sum);
        host.ask(&sandbox, "pause", json!({})).text(204);
    }
    host.kill(&sandbox);
    assert_eq!([host.stored("sandboxes"), host.stored("layers")], [0, 0]);
}
