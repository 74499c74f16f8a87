//! What a VM takes of the host's memory and descriptors.

use std::fs;
use std::io::Write;
use std::time::Duration;

use runxc_tests::{Container, is_full, scratch, wait_until};

use super::scene::processes_of;

fn monitor(container: &Container) -> String {
    let is_monitor = |pid: &String| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.contains("monitor"))
    };
    processes_of(container)
        .into_iter()
        .find(is_monitor)
        .unwrap()
}

fn resident_mib(pid: &str) -> u64 {
    let pages = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
    pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() / 256
}

#[test]
fn memory_is_taken_when_touched_and_given_back_when_freed() {
    let container = Container::busybox().memory_mib(512).sh("exec 3<&0
        echo idle; read -r _
        dd if=/dev/zero bs=200M count=1 | { head -c 1 > /dev/null; echo full; read -r _ <&3; }
        read -r _");
    let mut running = container.spawn();
    let mut input = running.take_stdin();
    running.wait_for("idle");
    let monitor = monitor(&container);
    let idle = resident_mib(&monitor);
    assert!(idle < 100, "{idle} MiB of 512 are taken at the start");

    writeln!(input).unwrap();
    running.wait_for("full");
    let full = resident_mib(&monitor);
    assert!(full > idle + 180, "{idle} MiB became only {full}");

    writeln!(input).unwrap();
    wait_until("the memory to come back", || {
        resident_mib(&monitor) < idle + 20
    });
    println!(
        "{idle} MiB idle, {full} full, {} afterwards",
        resident_mib(&monitor)
    );
}

#[test]
fn a_guest_with_free_memory_evicts_nothing_as_its_cache_grows() {
    let volume = scratch();
    fs::write(volume.path().join("file"), vec![1; 200 << 20]).unwrap();
    let container = Container::busybox().bind(volume.path(), "/volume", "ro");
    let container = container.sh("cat /volume/file >/dev/null; grep pgsteal_file /proc/vmstat");
    assert_eq!(container.run().ok(), "pgsteal_file 0");
}

#[test]
#[ignore = "long"]
fn an_idle_guest_gives_its_page_cache_back() {
    let volume = scratch();
    fs::write(volume.path().join("file"), vec![1; 200 << 20]).unwrap();
    let container = Container::busybox().bind(volume.path(), "/volume", "ro");
    let container = container.sh("cat /volume/file >/dev/null; echo cached; sleep 1d");
    let mut running = container.spawn();
    running.wait_for("cached");
    let monitor = monitor(&container);
    // That of the reading, and an idle one.
    let periods = Duration::from_secs(2 * 120);
    let full = resident_mib(&monitor);
    assert!(full > 200, "the guest has cached only {full} MiB");
    std::thread::sleep(periods);
    wait_until("the cache to come back", || {
        resident_mib(&monitor) < full - 150
    });
}

/// The long form has more files than the guest has memory to remember.
#[test]
fn a_large_tree_takes_few_descriptors_even_with_64_mib() {
    const PER_PART: usize = 4000;
    let parts = if is_full() { 25 } else { 1 };
    let tree = scratch();
    for file in 0..parts * PER_PART {
        let dir = tree
            .path()
            .join(format!("{}/{}", file / PER_PART, file / 100));
        if file % 100 == 0 {
            fs::create_dir_all(&dir).unwrap();
        }
        fs::write(
            dir.join(file.to_string()),
            if file == 0 { "found" } else { "" },
        )
        .unwrap();
    }
    let container = Container::busybox()
        .memory_mib(64)
        .bind(&tree, "/tree", "ro");
    let container = container.sh(r#"cd /tree/0/0
        for part in $(ls /tree | sort -n); do echo $part: $(find /tree/$part -type f | wc -l); done
        cat 0 -"#);
    let mut running = container.spawn();
    (0..parts).for_each(|part| running.wait_for(&format!("{part}: {PER_PART}\n")));
    running.wait_for("found");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", monitor(&container)));
    let descriptors = descriptors.unwrap().count();
    assert!(descriptors < 2500, "{descriptors} descriptors");
    running.wait().ok();
}
