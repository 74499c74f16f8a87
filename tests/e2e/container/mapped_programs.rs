//! Programs run from the host's page cache, and behave as any other mapping does.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, LoopMount, Mode, Run, Runtime, on_both, scratch};
use rustix::fs::{Advice, fadvise};

use super::busybox;

const PAGE: u64 = 4096;

on_both!(
    a_mapped_program_can_be_lent_changed_and_rewritten,
    the_hosts_truncation_gives_sigbus_and_efault,
    so_does_a_disk_that_fails,
);

fn words() -> Vec<u8> {
    let offsets = (0..256 * PAGE).step_by(8);
    offsets.flat_map(u64::to_le_bytes).collect()
}

fn mapping(container: Container, volume: &Path, verb: &str) -> (Container, PathBuf) {
    let path = volume.join("code");
    fs::write(&path, words()).unwrap();
    let container = container.bind(volume, "/data", "rw");
    let container = container.program(&["mapped_program", verb, "/data/code"]);
    (container, path)
}

fn ask(program: &mut Connection, verb: &str, page: u64) -> String {
    program.send(&format!("{verb} {}\n", page * PAGE)).unwrap();
    program.line().unwrap()
}

/// How many KiB of the file the monitor has let the guest read.
fn shared_kib(container: &Container) -> Option<u64> {
    let monitor = container.helper("runxc:monitor").unwrap();
    let maps = fs::read_to_string(format!("/proc/{monitor}/smaps")).unwrap();
    let after = maps.split_once("/data/code\n")?.1.split_once("\nRss:")?.1;
    after.split_whitespace().next()?.parse().ok()
}

fn a_mapped_program_can_be_lent_changed_and_rewritten(runtime: Runtime) {
    let volume = scratch();
    let (container, path) = mapping(busybox(runtime), volume.path(), "use");
    assert_eq!(container.run().ok(), "done");
    let mut expected = words();
    expected.truncate(250 * PAGE as usize);
    expected[9 * PAGE as usize..][..8].copy_from_slice(&(-99i64).to_le_bytes());
    assert!(
        fs::read(path).unwrap() == expected,
        "a private change shows"
    );
}

fn check_truncation(container: impl Fn() -> Container) {
    // The process itself, and the kernel on its behalf, each come upon it first.
    for (verb, before, after) in [("read", "819200", "SIGBUS"), ("send", "sent", "EFAULT")] {
        let volume = scratch();
        let (container, path) = mapping(container(), volume.path(), "serve");
        let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
        assert_eq!(ask(&mut program, verb, 200), before);
        let file = File::options().write(true).open(path).unwrap();
        file.set_len(100 * PAGE).unwrap();
        assert_eq!(ask(&mut program, verb, 200), after);
        assert_eq!(ask(&mut program, "read", 99), (99 * PAGE).to_string());
        assert_eq!(container.exec("echo alive").ok(), "alive");
    }
}

fn the_hosts_truncation_gives_sigbus_and_efault(runtime: Runtime) {
    check_truncation(|| busybox(runtime));
}

fn check_failing_disk(container: impl Fn() -> Container) {
    for (verb, answer) in [("read", "SIGBUS"), ("send", "EFAULT"), ("change", "SIGBUS")] {
        let disk = LoopMount::ext4();
        let (container, path) = mapping(container(), disk.path(), "serve");
        let file = File::open(path).unwrap();
        file.sync_all().unwrap();
        // The write may have left one folio, of which no part could be dropped later.
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
        assert_eq!(ask(&mut program, "read", 1), PAGE.to_string());
        fadvise(&file, 128 * PAGE, None, Advice::DontNeed).unwrap();
        disk.fail();
        assert_eq!(ask(&mut program, verb, 200), answer, "{verb}");
        assert_eq!(ask(&mut program, "read", 1), PAGE.to_string());
        assert_eq!(container.exec("echo alive").ok(), "alive");
    }
}

fn so_does_a_disk_that_fails(runtime: Runtime) {
    check_failing_disk(|| busybox(runtime));
}

#[test]
fn the_same_in_ring_3_with_two_vcpus() {
    let container = || Container::busybox().mode(Mode::Ring3).cpus(2);
    check_truncation(container);
    check_failing_disk(container);
}

#[test]
fn a_thread_that_only_spins_is_not_taken_for_one_whose_page_has_failed() {
    let volume = scratch();
    let (container, _) = mapping(Container::busybox(), volume.path(), "serve");
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    assert_eq!(ask(&mut program, "spin", 0), "spun");
    assert_eq!(ask(&mut program, "read", 3), (3 * PAGE).to_string());
    assert!(shared_kib(&container).is_some_and(|kib| kib > 0));
}

#[test]
fn the_pages_are_the_hosts_unless_the_container_declines() {
    for (key, value, is_shared) in [
        ("io.runxc.dax", "auto", true),
        ("io.runxc.dax", "off", false),
        ("io.runxc.boot", "cold", false),
    ] {
        let (volume, container) = (scratch(), Container::busybox().annotation(key, value));
        let (container, path) = mapping(container, volume.path(), "serve");
        let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
        assert_eq!(ask(&mut program, "read", 3), (3 * PAGE).to_string());
        let shared = shared_kib(&container);
        assert_eq!(shared.is_some_and(|kib| kib > 0), is_shared, "{value}");
        if is_shared {
            let file = File::options().write(true).open(path).unwrap();
            file.write_all_at(&7u64.to_le_bytes(), 3 * PAGE).unwrap();
            assert_eq!(ask(&mut program, "read", 3), "7");
        }
    }
}

#[test]
fn they_are_found_again_after_a_restore() {
    let volume = scratch();
    let (container, _) = mapping(Container::busybox(), volume.path(), "serve");
    let script = "mkfifo /dev/in; mapped_program serve /data/code <>/dev/in >/dev/out &
        echo ready; exec sleep 9999";
    let container = container.sh(script);
    let mut running = container.spawn();
    running.wait_for("ready");
    let read = |container: &Container, page: u64| {
        let offset = page * PAGE;
        let script = format!(
            "echo read {offset} >/dev/in; until grep -qx {offset} /dev/out; do sleep 0.1; done"
        );
        container.exec(&script).ok();
    };
    read(&container, 1);
    assert!(shared_kib(&container).is_some());
    container.command(&["checkpoint"]).run().ok();
    let container = container.annotation("io.runxc.dax", "off");
    container.command(&["restore", "--detach"]).run().ok();
    read(&container, 2);
}
