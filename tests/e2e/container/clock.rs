//! The container has the host's time.

use std::time::{Duration, UNIX_EPOCH};

use runxc_tests::{Run, Runtime, is_in_testbed, on_both, skip, wait_until};
use rustix::time::{ClockId, clock_settime};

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

#[test]
fn the_guest_follows_when_the_host_s_clock_is_set() {
    if !is_in_testbed() {
        skip!("it sets the machine's clock, so it runs only in the testbed");
    }
    let (container, _running) = idle(busybox(Runtime::Runxc).capability("CAP_SYS_TIME"));
    // Other tests share the host's clock, so it is the guest's that goes far astray.
    let inside = || container.exec("date +%s").ok().parse::<u64>().unwrap();
    container.exec("date -s 2001-01-01").ok();
    assert!(inside() < 1_000_000_000);
    let later = UNIX_EPOCH.elapsed().unwrap() + Duration::from_millis(200);
    clock_settime(ClockId::Realtime, later.try_into().unwrap()).unwrap();
    wait_until("the guest's clock", || inside().abs_diff(now()) < 5);
}
