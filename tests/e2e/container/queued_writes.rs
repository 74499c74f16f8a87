//! A write that the guest has queued is never lost in silence.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use runxc_tests::{Container, LoopMount, Run, Runtime, Tmpfs, on_both, scratch, sh, signal};
use rustix::process::Signal;

use super::busybox;

on_both!(
    a_disk_that_fills_up_refuses_the_very_write,
    a_file_of_the_largest_size_refuses_the_very_write,
);

const COUNT: &str = "exec 3>/v/count; n=0; while :; do
    n=$((n + 1)); echo $n >&3; [ $((n % 7)) != 0 ] || echo \"wrote $n\"; done";

fn last_number(text: &str) -> u64 {
    let whole = &text[..text.rfind('\n').unwrap()];
    whole.split_whitespace().last().unwrap().parse().unwrap()
}

#[test]
fn every_write_that_was_reported_outlives_a_kill_of_any_part() {
    let victims = ["container", "runxc:stand-in", "runxc:monitor"];
    for (round, victim) in victims.repeat(2).into_iter().enumerate() {
        let volume = scratch();
        let container = Container::busybox().bind(&volume, "/v", "rw").sh(COUNT);
        let mut running = container.spawn();
        running.wait_for("wrote 70\n");
        sleep(Duration::from_millis(round as u64 * 7919 % 100));
        match victim {
            "container" => container.kill("KILL"),
            helper => signal(container.helper(helper).unwrap(), Signal::KILL),
        }
        let reported = last_number(&running.wait().stdout);
        let written = fs::read_to_string(volume.path().join("count")).unwrap();
        let numbers = written.lines().map(|line| line.parse::<u64>().ok());
        let count = (1..)
            .zip(numbers)
            .take_while(|&(n, found)| found == Some(n))
            .count();
        assert!(count as u64 >= reported, "{victim}: {count} of {reported}");
    }
}

fn a_disk_that_fills_up_refuses_the_very_write(runtime: Runtime) {
    let volume = scratch();
    let _disk = Tmpfs::mount(volume.path(), "8m");
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let filled = container.sh("dd if=/dev/zero of=/v/file bs=16k").run();
    filled.fails_with("No space left on device");
    filled.fails_with("512+0 records out");
}

fn a_file_of_the_largest_size_refuses_the_very_write(runtime: Runtime) {
    const EXT4_LIMIT: u64 = (16 << 40) - 4096;
    let disk = LoopMount::ext4();
    let container = busybox(runtime).bind(disk.path(), "/v", "rw").sh(&format!(
        "exec 3>>/v/file; echo >&3; truncate -s {EXT4_LIMIT} /v/file; echo >&3"
    ));
    container.run().fails_with("write error: File too large");
}

/// The script writes until that fails. Its first write has shown it a disk with room.
fn write_while_another_fills_the_disk(container: Container) -> (u64, u64, String) {
    let volume = scratch();
    let _disk = Tmpfs::mount(volume.path(), "256m");
    let script = "exec 3>/v/file; line=$(printf %04095d 0); n=0; while echo $line >&3; do
        n=$((n + 1)); [ $n != 10 ] || echo ready; done; echo $n";
    let container = container.bind(&volume, "/v", "rw").sh(script);
    let mut running = container.spawn();
    running.wait_for("ready");
    // At a stroke, so that the guest cannot see the room shrink.
    let mut shrink = sh(
        r#"until mount -o "remount,size=$(($(du -sk "$1" | cut -f1) + 1024))k" "$1"; do :; done"#,
    );
    shrink.arg(volume.path()).run().ok();
    let output = running.wait();
    assert!(
        output.stderr.contains("No space left on device"),
        "{output}"
    );
    let stored = fs::metadata(volume.path().join("file")).unwrap().len() / 4096;
    (last_number(&output.stdout), stored, output.stderr)
}

#[test]
fn a_late_error_reaches_the_writer_and_the_log() {
    let (accepted, stored, log) = write_while_another_fills_the_disk(Container::busybox());
    assert_eq!(
        log.contains("/v/file\" was lost"),
        accepted > stored,
        "{accepted}, {stored}: {log}"
    );
}

#[test]
fn a_synchronous_volume_accepts_only_what_it_has_stored() {
    let container = Container::busybox().annotation("io.runxc.volume-writes", "sync");
    let (accepted, stored, _) = write_while_another_fills_the_disk(container);
    assert_eq!(accepted, stored);
}
