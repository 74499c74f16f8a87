use std::thread::sleep;
use std::time::Duration;

use runxc_tests::{SandboxHost, json, signal, wait_until};
use rustix::process::Signal;

use super::{count, start_counter};

#[test]
fn an_idle_sandbox_has_no_process_until_its_next_request() {
    let host = SandboxHost::start(
        "",
        "idle = '2s'; command = ['/programs/function']; port = 8080",
    );
    let sandbox = host.create(json!({}));
    for round in 1..=3 {
        assert_eq!(count(&host, &sandbox), round);
        wait_until("it to sleep", || host.processes().is_empty());
        assert_eq!(host.list()[0]["state"], "running");
    }
    host.sh(
        &sandbox,
        "while [ ! -e /enough ]; do :; done >/dev/null 2>&1 &",
    );
    sleep(Duration::from_secs(6));
    assert_eq!(host.list()[0]["asleep"], false, "it is at work");
    host.sh(&sandbox, "touch /enough");
    wait_until("it to sleep", || host.processes().is_empty());

    host.ask(&sandbox, "timeout", json!({"timeout": 0}))
        .text(204);
    wait_until("it to time out", || {
        host.list().is_empty() && host.stored("layers") == 0
    });
    assert_eq!(host.stored("sandboxes"), 0);
}

#[test]
fn a_request_that_makes_its_time_run_out_is_still_answered() {
    let host = SandboxHost::start("", "");
    let now = || json!({"timeout": 0});
    for _ in 0..5 {
        host.create(now());
        let parent = host.create(json!({}));
        let children = host.ask(&parent, "fork", now()).json(201);
        assert!(children[0]["sandbox"].is_object(), "{children}");
        host.ask(&parent, "timeout", now()).text(204);
        wait_until("all three to time out", || host.list().is_empty());
    }
}

#[test]
fn a_sandbox_whose_vm_dies_goes_back_to_its_last_pause_or_is_gone() {
    let host = SandboxHost::start("", "");
    let (kept, _lost) = (host.create(json!({})), host.create(json!({})));
    start_counter(&host, &kept);
    assert_eq!(count(&host, &kept), 1);
    host.ask(&kept, "pause", json!({})).text(204);
    assert!(
        host.try_sh(&kept, "true")
            .unwrap_err()
            .contains("it is paused")
    );
    host.ask(&kept, "connect", json!({})).text(201);
    assert_eq!(count(&host, &kept), 2);
    for pid in host.monitors().into_iter().chain(host.nurseries()) {
        signal(pid, Signal::KILL);
    }
    wait_until(
        "both to be noticed",
        || matches!(&host.list()[..], [only] if only["state"] == "paused"),
    );
    host.ask(&kept, "connect", json!({})).text(201);
    assert_eq!(count(&host, &kept), 2);
}
