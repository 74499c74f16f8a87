use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use runxc_tests::{FunctionHost, Run, is_full, sh, wait_until};

const CLIENTS: u32 = 64;

#[test]
fn requests_are_answered_rightly_or_refused_while_clones_are_killed() {
    let total = if is_full() { 10_000 } else { 640 };
    let host = FunctionHost::start(&[("f", "concurrency = 16; max_instances = 4; idle = '2s'")]);
    let pids = [host.process.pid(), host.nurseries()[0]];
    let descriptors = || pids.map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count());
    host.wait_for_rest();
    // A spare jail takes two, and any mount on the host drops it.
    let [own, nursery] = descriptors();
    let at_rest = [own, nursery + 2];

    let (next, failures, mut kills) = (AtomicU32::new(0), AtomicU32::new(0), 0);
    let ask = || {
        let mut client = host.connect().unwrap();
        while let number = next.fetch_add(1, Relaxed)
            && number < total
        {
            let answer = client.get(&format!("/f/echo/{number}"));
            match answer.status {
                200 => assert_eq!(answer.body, number.to_string()),
                502 | 503 => drop(failures.fetch_add(1, Relaxed)),
                _ => panic!("{answer:?}"),
            }
        }
    };
    thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(ask)).collect();
        let mut last_kill = 0;
        while !clients.iter().all(|client| client.is_finished()) {
            if next.load(Relaxed) > last_kill + 200
                && let Some(victim) = host.monitors().first()
            {
                let _ = sh("kill -9 $1").arg(victim.to_string()).run();
                (kills, last_kill) = (kills + 1, next.load(Relaxed));
            }
            thread::sleep(Duration::from_millis(50));
        }
    });
    let failures = failures.into_inner();
    println!("{total} requests, {kills} kills, {failures} failures");
    assert!(kills > 0 && failures <= kills * 16, "{failures} of {kills}");

    wait_until("all to be given back", || {
        host.monitors().is_empty() && descriptors() <= at_rest
    });
    assert_eq!(host.metric("instances"), 0.0);
    host.wait_for_rest();
    assert_eq!(host.ok("/f/echo/still"), "still");
}
