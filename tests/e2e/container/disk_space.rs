//! A file that the host deletes gives up its space, once the container no longer has it open.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Run, Runtime, Tmpfs, on_both, scratch, sh, wait_until};
use rustix::fs::statvfs;

use super::busybox;

on_both!(
    however_the_container_has_used_it,
    only_after_its_last_close,
    a_file_that_is_replaced_over_and_over_can_always_be_read,
);

fn with_shell(runtime: Runtime, test: impl FnOnce(&mut Connection, &Path)) {
    let volume = scratch();
    let _tmpfs = Tmpfs::mount(volume.path(), "64m");
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let container = container.set("/process/cwd", "/v").args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    test(&mut shell, volume.path());
}

#[track_caller]
fn run(shell: &mut Connection, script: &str) {
    let line = format!("{script}; echo $?\n");
    shell.ask(&line, &["0"]).unwrap();
}

fn is_empty(volume: &Path) -> bool {
    let room = statvfs(volume).unwrap();
    room.f_bfree == room.f_blocks
}

fn however_the_container_has_used_it(runtime: Runtime) {
    with_shell(runtime, |shell, volume| {
        let on_host = |script| sh(script).current_dir(volume).run().ok();
        on_host("mkdir dir; seq 99999 | tee seen read replaced linked dir/read; ln linked other");
        on_host("cp $(command -v busybox) true");
        run(
            shell,
            "[ -s seen ] && ./true && seq 999 | tee made sent >/dev/null",
        );
        run(shell, "cat read replaced linked dir/read >/dev/null");
        // That ends the watch of a file which the container has made.
        on_host("for _ in $(seq 20); do cat sent; done");
        on_host(": >new; mv new replaced; rm -r seen read linked dir true made sent");
        sleep(Duration::from_secs(3));
        on_host("rm other");
        wait_until("the volume is empty", || is_empty(volume));
    });
}

fn only_after_its_last_close(runtime: Runtime) {
    with_shell(runtime, |shell, volume| {
        fs::write(volume.join("log"), "line\n").unwrap();
        run(shell, "exec 3<log");
        fs::remove_file(volume.join("log")).unwrap();
        sleep(Duration::from_secs(3));
        let look = "stat -Lc %h /proc/self/fd/3; cat <&3\n";
        shell.ask(look, &["0", "line"]).unwrap();
        assert!(!is_empty(volume));
        run(shell, "exec 3<&-");
        wait_until("the volume is empty", || is_empty(volume));
    });
}

/// The guest opens a cached file before the host knows, so the host must not let go of it at once.
fn a_file_that_is_replaced_over_and_over_can_always_be_read(runtime: Runtime) {
    with_shell(runtime, |shell, volume| {
        let replace = || {
            fs::write(volume.join("next"), "text\n").unwrap();
            fs::rename(volume.join("next"), volume.join("file")).unwrap();
        };
        replace();
        let read = "until [ -e stop ]; do read line <file && [ $line = text ] || break; done";
        run(shell, "[ -s file ]");
        shell.send(&format!("{read}; ls stop 2>&1\n")).unwrap();
        for _ in 0..1000 {
            replace();
            sleep(Duration::from_millis(3));
        }
        fs::write(volume.join("stop"), "").unwrap();
        assert_eq!(shell.line().unwrap(), "stop");
    });
}

/// As on NFS, where the descriptor would leave an `.nfs` file.
#[test]
fn an_idle_file_that_cannot_be_watched_is_closed() {
    let volume = scratch();
    let _ramfs = Tmpfs::ramfs(volume.path());
    fs::write(volume.path().join("unwatched"), "line\n").unwrap();
    let container = Container::busybox().bind(&volume, "/v", "rw").args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    let is_held = || {
        let monitor = container.helper("runxc:monitor").unwrap();
        let list = format!("ls -l /proc/{monitor}/fd 2>&1 || true");
        sh(&list).run().ok().contains("/unwatched")
    };
    for _ in 0..2 {
        shell
            .ask("exec 3</v/unwatched; cat <&3\n", &["line"])
            .unwrap();
        assert!(is_held());
        run(&mut shell, "exec 3<&-");
        wait_until("the monitor has closed it", || !is_held());
    }
}
