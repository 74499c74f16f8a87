//! A tree with more files than the VM has watches.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use runxc_tests::workloads::Connection;
use runxc_tests::{Runtime, on_both, scratch};
use serde_json::json;

use super::busybox;

on_both!(each_file_shows_the_hosts_changes_at_once);

/// A container of 32 MiB has about 1,200 watches.
const FILES: usize = 2000;

fn each_file_shows_the_hosts_changes_at_once(runtime: Runtime) {
    let volume = scratch();
    let on_host = |number: usize| volume.path().join(number.to_string());
    (0..FILES).for_each(|number| fs::write(on_host(number), "old").unwrap());
    let container = busybox(runtime).memory_mib(32).bind(&volume, "/v", "rw");
    let container = container.args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    let mut ask = |line: String, answer: &str| shell.ask(&(line + "\n"), &[answer]).unwrap();
    ask("find /v -size 3c | wc -l".into(), &FILES.to_string());
    for number in (0..FILES).step_by(50) {
        // With built-in commands, so that nothing else is asked in between.
        let look = format!("f=/v/{number}; [ -s $f ]; a=$?; [ -k $f ]; echo $a$?");
        ask(look.clone(), "01");
        fs::write(on_host(number), "").unwrap();
        ask(look.clone(), "11");
        fs::set_permissions(on_host(number), Permissions::from_mode(0o1644)).unwrap();
        ask(look, "10");
        fs::write(on_host(number), "new\n").unwrap();
        ask("read line <$f; echo $line".into(), "new");
    }
    ask("rm /v/*; echo $?".into(), "0");
    assert_eq!(fs::read_dir(&volume).unwrap().count(), 0);
}

/// A walk pushes names out of the cache. Asking for that is quicker, and leaves the pages alone.
#[test]
fn a_files_pages_outlast_its_cached_name_unless_it_has_lost_that_name() {
    let volume = scratch();
    let write = |name| fs::write(volume.path().join(name), vec![0; 16 << 20]).unwrap();
    write("file");
    let container = busybox(Runtime::Runxc).set("/linux/readonlyPaths", json!([]));
    let container = container.bind(&volume, "/v", "ro").args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    let mut is_cached_after = |script: &str, answer: &str| {
        let look = r#"awk '$1 == "Cached:" { print ($2 >= 16384) }' /proc/meminfo"#;
        let line = format!("{script} >/dev/null && {look} || echo failed\n");
        shell.ask(&line, &[answer]).unwrap();
    };
    is_cached_after("cat /v/file", "1");
    is_cached_after("(echo 2 >/proc/sys/vm/drop_caches)", "1");
    is_cached_after("ls -l /v/file", "1");
    write("next");
    fs::rename(volume.path().join("next"), volume.path().join("file")).unwrap();
    is_cached_after("ls -l /v/file", "0");
}
