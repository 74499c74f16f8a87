//! A program that reads a directory's small files in turn has the next ones fetched ahead.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Run, Runtime, on_both, scratch, sh};

use super::busybox;

on_both!(
    a_walk_reads_every_file_rightly,
    what_the_host_changes_after_the_fetch_is_seen,
);

/// Returns their names in the order of a listing.
fn make_files(dir: &Path, sizes: impl IntoIterator<Item = usize>) -> Vec<String> {
    for (number, size) in sizes.into_iter().enumerate() {
        let contents = Vec::from_iter((number..number + size).map(|place| (place % 251) as u8));
        fs::write(dir.join(number.to_string()), contents).unwrap();
    }
    let entries = fs::read_dir(dir).unwrap();
    Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()))
}

/// Of 100 files. Their access times tell which the host has read.
fn fetched_for(size: usize, listing: &str, places: impl Iterator<Item = usize>) -> usize {
    let volume = scratch();
    let names = make_files(volume.path(), [size; 100]);
    sh("touch -d @0 *").current_dir(&volume).run().ok();
    let chosen = Vec::from_iter(places.map(|place| names[place].as_str())).join(" ");
    let script = format!("cd /v; {listing}; cat {chosen} >/dev/null");
    let container = Container::busybox().bind(&volume, "/v", "rw");
    container.sh(&script).run().ok();
    let was_read = |name: &&String| fs::metadata(volume.path().join(name)).unwrap().atime() != 0;
    names.iter().filter(was_read).count()
}

#[test]
fn it_begins_with_the_second_file_and_is_bounded() {
    assert_eq!(fetched_for(100, "ls", 0..1), 1);
    assert_eq!(fetched_for(100, "ls", 0..2), 1 + 16);
    assert_eq!(fetched_for(16_385, "ls", 0..2), 1 + 3);
    assert_eq!(fetched_for(65_537, "ls", 0..2), 2);
    assert_eq!(fetched_for(100, "true", 0..2), 2);
}

#[test]
fn in_any_other_order_it_begins_with_half_of_the_files() {
    assert_eq!(fetched_for(100, "ls", (55..100).rev()), 45);
    assert_eq!(fetched_for(100, "ls", (45..100).rev()), 100);
}

fn a_walk_reads_every_file_rightly(runtime: Runtime) {
    let volume = scratch();
    let sizes = [0, 1, 4095, 4096, 4097, 16_385, 65_535, 65_536, 65_537];
    make_files(volume.path(), sizes.into_iter().cycle().take(200));
    let others = "mkdir dir; cp 1* dir; ln 1 link; ln -s 2 symlink; mkfifo fifo";
    sh(others).current_dir(&volume).run().ok();
    let script = "find . -type f -exec md5sum {} +";
    let container = busybox(runtime).bind(&volume, "/v", "ro");
    let found = container.set("/process/cwd", "/v").sh(script).run().ok();
    assert_eq!(found, sh(script).current_dir(&volume).run().ok());
}

fn what_the_host_changes_after_the_fetch_is_seen(runtime: Runtime) {
    let volume = scratch();
    let names = make_files(volume.path(), [100; 10]);
    let container = busybox(runtime).bind(&volume, "/v", "ro").args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    let begin = format!(
        "cd /v; ls >/dev/null; cat {} | wc -c\n",
        names[..2].join(" ")
    );
    shell.ask(&begin, &["200"]).unwrap();

    let path = |place: usize| volume.path().join(&names[place]);
    fs::write(path(2), "x".repeat(100)).unwrap();
    File::create(path(3)).unwrap();
    fs::write(path(0), "moved").unwrap();
    fs::rename(path(0), path(4)).unwrap();
    let expected = "x".repeat(100) + "moved";
    let read = format!("cat {}; echo\n", names[2..5].join(" "));
    shell.ask(&read, &[&expected]).unwrap();
}
