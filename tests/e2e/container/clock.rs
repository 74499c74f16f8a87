//! The container has the host's time.

use std::time::{Duration, UNIX_EPOCH};

use runxc_tests::{Run, Runtime, on_both};

use super::{busybox, idle};

on_both!(the_clock_is_right_before_and_after_a_pause);

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn the_clock_is_right_before_and_after_a_pause(runtime: Runtime) {
    let (container, _running) = idle(busybox(runtime).install("file_times"));
    container.exec("file_times").ok();
    let check = || {
        let before = now();
        let inside: u64 = container.exec("date +%s").ok().parse().unwrap();
        let range = before - 1..=now() + 1;
        assert!(range.contains(&inside), "{inside} is outside {range:?}");
    };
    check();
    container.command(&["pause"]).run().ok();
    std::thread::sleep(Duration::from_secs(5));
    container.command(&["resume"]).run().ok();
    check();
}
