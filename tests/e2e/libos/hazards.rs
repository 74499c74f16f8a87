//! What running in ring 0, or being patched, could break. The cases are in programs/.

use std::fs;

use runxc_tests::*;

use super::{both_cpus, with_tmpfs};

const PROGRAMS: [&str; 10] = [
    "libos_stack",
    "libos_faults",
    "libos_signals",
    "libos_crossings",
    "libos_processes_glibc",
    "libos_processes_musl",
    "libos_observers",
    "libos_fallback",
    "libos_patching",
    "libos_mappings",
];

/// The case that has a test of its own.
const INTERRUPTS: &str = "software_interrupts";

fn check(mode: Mode) {
    let _turn = both_cpus();
    let (ring, abom) = match mode {
        Mode::Ring0 => (0, "on"),
        Mode::Eager => (0, "eager"),
        Mode::NoAbom => (0, "off"),
        Mode::Ring3 => (3, "off"),
    };
    let container = with_tmpfs(Container::busybox().mode(mode).cpus(2))
        .capability("CAP_SYS_RESOURCE")
        .push("/process/env", format!("RING={ring}"))
        .push("/process/env", format!("ABOM={abom}"))
        .push("/process/env", format!("EXCEPT={INTERRUPTS}"))
        .sh("echo ready; exec sleep 9999");
    let all = PROGRAMS.iter().chain(&["libos_smash", "libos_i386"]);
    let container = all.clone().fold(container, |to, name| to.install(name));
    let mut running = container.spawn();
    running.wait_for("ready");

    for name in PROGRAMS {
        container.exec(name).ok();
    }
    let segmentation_fault = 128 + 11;
    let smashed = container.exec("libos_smash").exits_with(segmentation_fault);
    assert_eq!(smashed.trim(), format!("ring {ring}"));
    container.exec("libos_i386").exits_with(40 + 3);

    assert_eq!(container.stats().sites_patched > 0, abom != "off");
    for name in all {
        let on_host = fs::read(container.rootfs.join("programs").join(name)).unwrap();
        assert!(
            on_host == fs::read(program(name)).unwrap(),
            "{name} changed"
        );
    }
}

#[test]
fn in_ring_0() {
    check(Mode::Ring0);
}

#[test]
#[ignore = "long"]
fn when_patching_on_first_use() {
    check(Mode::Eager);
}

#[test]
#[ignore = "long"]
fn without_patching() {
    check(Mode::NoAbom);
}

/// This tests the cases.
#[test]
#[ignore = "long"]
fn in_ring_3() {
    check(Mode::Ring3);
}

#[test]
fn every_software_interrupt_faults() {
    for mode in Mode::ALL {
        let ring = if mode == Mode::Ring3 { 3 } else { 0 };
        let container = Container::busybox().mode(mode).cpus(2);
        let container = container.push("/process/env", format!("RING={ring}"));
        container.program(&["libos_faults", INTERRUPTS]).run().ok();
    }
}

#[test]
fn a_patched_program_has_its_checksum() {
    let container = Container::busybox().mode(Mode::Eager);
    let container = container.sh("sha256sum </bin/busybox; cat /proc/xlibos/stats");
    let original = sh("sha256sum <bin/busybox")
        .current_dir(container.rootfs.path())
        .run()
        .ok();
    let inside = container.run().ok();
    assert!(inside.starts_with(&original), "{inside}");
    assert!(Stats::parse(&inside).sites_patched > 0);
}

/// Moving the frame to that stack faults too, and must not do so for ever.
#[test]
#[ignore = "long"]
fn a_kernel_stack_overflow_is_reported() {
    let container = Container::busybox().program(&["libos_kernel_overflow"]);
    container.run().fails_with("double fault");
}
