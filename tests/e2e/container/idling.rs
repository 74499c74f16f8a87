//! A container that waits uses none of its CPU quota.

use std::fs;

use runxc_tests::{Container, is_in_testbed, skip};

use super::kvm_count;

const POLLING: &str = "/sys/module/kvm/parameters/halt_poll_ns";

#[test]
fn a_vcpu_sleeps_without_polling_whatever_the_host_allows() {
    if !is_in_testbed() {
        skip!("it changes a parameter of KVM; set RUNXC_TESTBED=1");
    }
    // KVM polls only for sleeps that are shorter than this.
    let usual = fs::read(POLLING).unwrap();
    fs::write(POLLING, "1000000000").unwrap();
    let script = "for n in $(seq 20); do usleep 10000; done; echo rested; exec sleep 9999";
    let container = Container::busybox().sh(script);
    let mut running = container.spawn();
    running.wait_for("rested");
    fs::write(POLLING, usual).unwrap();

    assert!(kvm_count(&container, "halt_exits") >= 20);
    assert_eq!(kvm_count(&container, "halt_attempted_poll"), 0);
}
