//! A shared mapping of a volume's file is the same memory as the host's, and as other containers'.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use runxc_tests::workloads::Connection;
use runxc_tests::{
    Container, LoopMount, Mode, Run, Running, Runtime, Tmpfs, on_both, program, scratch, sh, signal,
};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;

use super::busybox;

/// Of 8 bytes.
const WORDS_PER_PAGE: u64 = 512;
const BEYOND_THE_WINDOW: u64 = 1 << 40;

on_both!(
    every_way_to_a_word_finds_the_last_store,
    a_mapping_that_only_reads_follows_the_host,
    no_atomic_addition_is_lost,
    the_files_beside_it_are_as_its_memory_says,
    semaphores_wake_the_other_side,
    a_file_grows_and_shrinks_under_its_mapping,
    a_file_may_be_larger_than_the_containers_memory,
    #[ignore = "long"]
    all_of_such_a_file_can_be_stored_to,
    a_store_without_room_gives_sigbus,
    so_does_a_page_that_has_lost_its_room,
    those_who_read_the_file_hear_of_stores,
    a_time_that_is_set_after_a_store_stays,
);

struct Peer {
    program: Connection,
    container: Option<Container>,
}

impl Peer {
    fn on_host(dir: &Path) -> Self {
        let program = Connection::through(Command::new(program("shared_memory")).arg(dir));
        let (program, container) = (program.unwrap(), None);
        Self { program, container }.mapping(true)
    }

    fn start(container: Container, dir: &Path, access: &str) -> Self {
        let container = container.bind(dir, "/data", access);
        let container = container.program(&["shared_memory", "/data"]);
        let program = Connection::through(&mut container.command(&["run"])).unwrap();
        let container = Some(container);
        Self { program, container }
    }

    fn inside(container: Container, dir: &Path) -> Self {
        Self::start(container, dir, "rw").mapping(true)
    }

    fn mapping(mut self, writes: bool) -> Self {
        self.check(&format!("map {}", u8::from(writes)), 1);
        self
    }

    fn tell(&mut self, line: &str) {
        self.program.send(&format!("{line}\n")).unwrap();
    }

    #[track_caller]
    fn hear(&mut self, answer: impl ToString) {
        assert_eq!(self.program.line().unwrap(), answer.to_string());
    }

    #[track_caller]
    fn check(&mut self, line: &str, answer: impl ToString) {
        self.tell(line);
        assert_eq!(self.program.line().unwrap(), answer.to_string(), "{line}");
    }

    #[track_caller]
    fn store(&mut self, index: u64, value: u64) {
        self.check(&format!("store {index} {value}"), value);
    }

    #[track_caller]
    fn finds(&mut self, index: u64, answer: impl ToString) {
        self.check(&format!("load {index}"), answer);
    }
}

fn make_memory(dir: &Path, pages: u64) -> File {
    let file = File::create_new(dir.join("memory")).unwrap();
    file.set_len(pages * 4096).unwrap();
    file
}

fn every_way_to_a_word_finds_the_last_store(runtime: Runtime) {
    let disk = LoopMount::ext4();
    make_memory(disk.path(), 1);
    let inside = || Peer::inside(busybox(runtime), disk.path());
    let mut peers = [Peer::on_host(disk.path()), inside(), inside()];
    peers[1].check("mlock 0", 0);
    for (value, writer) in (1..).zip([0, 1, 2, 1, 0, 2]) {
        let verb = if value <= 3 { "store" } else { "write" };
        peers[writer].check(&format!("{verb} 5 {value}"), value);
        for peer in &mut peers {
            for verb in ["load", "read", "sendfile", "copy", "private"] {
                peer.check(&format!("{verb} 5"), value);
            }
        }
    }
    peers[1].store(5, 77);
    peers[1].check("unmap", 0);
    peers[1].check("read 5", 77);
}

fn a_mapping_that_only_reads_follows_the_host(runtime: Runtime) {
    let dir = scratch();
    let file = make_memory(dir.path(), 1);
    let mut guest = Peer::start(busybox(runtime), dir.path(), "ro").mapping(false);
    guest.finds(0, 0);
    file.write_all_at(&3u64.to_le_bytes(), 0).unwrap();
    guest.finds(0, 3);
    Peer::on_host(dir.path()).store(0, 4);
    guest.finds(0, 4);
}

fn no_atomic_addition_is_lost(runtime: Runtime) {
    const EACH: u64 = 3_000_000;
    let dir = scratch();
    make_memory(dir.path(), 1);
    let inside = || Peer::inside(busybox(runtime), dir.path());
    let mut peers = [inside(), inside(), Peer::on_host(dir.path())];
    (peers.iter_mut()).for_each(|peer| peer.tell(&format!("count 0 {EACH}")));
    peers.iter_mut().for_each(|peer| peer.hear(EACH));
    peers.iter_mut().for_each(|peer| peer.finds(0, 3 * EACH));
}

fn play(verb: &str, turns: u64, mut peers: [Peer; 2]) {
    for (side, peer) in peers.iter_mut().enumerate() {
        peer.tell(&format!("{verb} {side} {turns}"));
    }
    peers.iter_mut().for_each(|peer| peer.hear(turns));
}

fn the_files_beside_it_are_as_its_memory_says(runtime: Runtime) {
    let dir = scratch();
    make_memory(dir.path(), 1);
    let guest = Peer::inside(busybox(runtime), dir.path());
    play("play", 400, [guest, Peer::on_host(dir.path())]);
}

fn semaphores_wake_the_other_side(runtime: Runtime) {
    let dir = scratch();
    make_memory(dir.path(), 1);
    let inside = || Peer::inside(busybox(runtime), dir.path());
    let reset = || {
        let mut host = Peer::on_host(dir.path());
        host.store(0, 0);
        host.check("semaphores", 0);
        host
    };
    play("relay", 10, [reset(), inside()]);
    reset();
    play("relay", 10, [inside(), inside()]);
    reset();
    inside().check("relay 2 10", 10);
}

fn check_resizing(container: Container) {
    let dir = scratch();
    let file = make_memory(dir.path(), 0);
    let (mut guest, mut host) = (
        Peer::inside(container, dir.path()),
        Peer::on_host(dir.path()),
    );
    guest.finds(0, "SIGBUS");
    // The second is beyond the room that it had to grow.
    for pages in [3, 1000] {
        let last = pages * WORDS_PER_PAGE - 1;
        file.set_len(pages * 4096).unwrap();
        guest.store(last, pages);
        host.finds(last, pages);
        guest.finds(last + 1, "SIGBUS");
    }
    // The process, the kernel on its behalf, and a futex call each come upon it first.
    for (verb, answer) in [("load", "SIGBUS"), ("copy", "-1"), ("futex-store", "-1")] {
        file.set_len(2 * 4096).unwrap();
        guest.store(WORDS_PER_PAGE, 1);
        file.set_len(4096).unwrap();
        guest.check(&format!("{verb} {WORDS_PER_PAGE} 2"), answer);
    }
    guest.check(&format!("truncate {}", 2 * WORDS_PER_PAGE), 0);
    guest.store(WORDS_PER_PAGE, 1);
    guest.check("truncate 1", 0);
    guest.finds(WORDS_PER_PAGE, "SIGBUS");
    guest.store(0, 9);
    host.finds(0, 9);
}

fn a_file_grows_and_shrinks_under_its_mapping(runtime: Runtime) {
    check_resizing(busybox(runtime));
}

#[test]
fn the_same_in_ring_3_with_two_vcpus() {
    check_resizing(Container::busybox().mode(Mode::Ring3).cpus(2));
}

fn a_file_may_be_larger_than_the_containers_memory(runtime: Runtime) {
    let dir = scratch();
    let file = make_memory(dir.path(), 1);
    let small = || Peer::inside(busybox(runtime).memory_mib(64), dir.path());
    let (mut grown, mut host) = (small(), Peer::on_host(dir.path()));
    grown.store(0, 1);
    for mib in [100, 2048] {
        let last = (mib << 8) * WORDS_PER_PAGE - 1;
        file.set_len(mib << 20).unwrap();
        for guest in [&mut grown, &mut small()] {
            guest.store(last, mib);
            host.finds(last, mib);
            host.store(last, 2);
            guest.finds(last, 2);
            guest.finds(0, 1);
        }
    }
    file.set_len(4096).unwrap();
    grown.finds((2048 << 8) * WORDS_PER_PAGE - 1, "SIGBUS");
    grown.finds(0, 1);
}

#[test]
#[ignore = "long"]
fn the_largest_file_has_256_gib() {
    let dir = scratch();
    make_memory(dir.path(), 1).set_len(256 << 30).unwrap();
    let mut guest = Peer::inside(Container::busybox().memory_mib(8192), dir.path());
    let (mut host, last) = (Peer::on_host(dir.path()), (256 << 30) / 8 - 1);
    guest.store(last, 1);
    host.finds(last, 1);
    host.store(last, 2);
    guest.finds(last, 2);
}

/// The host must write its pages back, and not kill the VM that they are charged to.
fn all_of_such_a_file_can_be_stored_to(runtime: Runtime) {
    let disk = LoopMount::ext4();
    // The container is then charged for the file's cache, and not for the loop device's own pages.
    let fill = "dd if=/dev/zero of=memory bs=1M count=200 oflag=direct conv=fsync status=none";
    sh(fill).current_dir(disk.path()).run().ok();
    let script = "import mmap, os
heap, memory = b'x' * (32 << 20), mmap.mmap(os.open('/v/memory', os.O_RDWR), 0)
pages = range(0, len(memory), 4096)
for place in pages: memory[place] = 1
print(sum(memory[place] for place in pages))";
    let container = Container::system().runtime(runtime).memory_mib(64);
    let container = (container.set("/root/readonly", true)).bind(disk.path(), "/v", "rw");
    let output = container.args(&["python3", "-c", script]).run().ok();
    assert_eq!(output, (200 << 8).to_string());
}

fn a_store_without_room_gives_sigbus(runtime: Runtime) {
    let dir = scratch();
    let _small = Tmpfs::mount(dir.path(), "8k");
    make_memory(dir.path(), 3);
    let mut guest = Peer::inside(busybox(runtime), dir.path());
    guest.store(0, 1);
    guest.store(WORDS_PER_PAGE, 2);
    guest.check(&format!("store {} 3", 2 * WORDS_PER_PAGE), "SIGBUS");
    guest.store(0, 4);
    Peer::on_host(dir.path()).finds(0, 4);
}

/// A file system that copies on write needs new room for a page after each writeback.
fn so_does_a_page_that_has_lost_its_room(runtime: Runtime) {
    let dir = scratch();
    let _small = Tmpfs::mount(dir.path(), "8k");
    let (file, filler) = (make_memory(dir.path(), 2), dir.path().join("filler"));
    let mut guest = Peer::inside(busybox(runtime), dir.path());
    guest.store(0, 1);
    for (verb, answer) in [("store", "SIGBUS"), ("copy", "-1"), ("futex-store", "-1")] {
        guest.store(WORDS_PER_PAGE, 2);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&file, punch, 4096, 4096).unwrap();
        fs::write(&filler, [0; 4096]).unwrap();
        guest.check(&format!("{verb} {WORDS_PER_PAGE} 3"), answer);
        guest.finds(0, 1);
        fs::remove_file(&filler).unwrap();
    }
    guest.store(WORDS_PER_PAGE, 4);
    Peer::on_host(dir.path()).finds(WORDS_PER_PAGE, 4);
}

fn those_who_read_the_file_hear_of_stores(runtime: Runtime) {
    let dir = scratch();
    make_memory(dir.path(), 1);
    let mut writer = Peer::inside(busybox(runtime), dir.path());
    let mut reader = Peer::start(busybox(runtime), dir.path(), "ro");
    writer.check("lock 1", 0);
    reader.check("read 0", 0);
    for (value, ending) in (1..).zip(["sync", "lock 0", "unmap"]) {
        writer.store(0, value);
        writer.check(ending, 0);
        reader.check("read 0", value);
    }
}

fn a_time_that_is_set_after_a_store_stays(runtime: Runtime) {
    let dir = scratch();
    let file = make_memory(dir.path(), 1);
    let mut guest = Peer::inside(busybox(runtime), dir.path());
    guest.store(0, 1);
    guest.check("date 1000", 0);
    guest.check("unmap", 0);
    assert_eq!(file.metadata().unwrap().mtime(), 1000);
}

/// Its stores are then its own until it syncs, and it has lost none.
fn assert_has_a_copy(guest: &mut Peer, host: &mut Peer) {
    guest.finds(1, 5);
    guest.store(0, 6);
    host.finds(0, 0);
    guest.check("sync", 0);
    host.finds(0, 6);
    let log = guest.container.as_ref().unwrap().exec("dmesg").ok();
    assert_eq!(log.matches("memory have a copy: ").count(), 1, "{log}");
}

#[test]
fn the_page_cache_takes_over_where_the_window_cannot_serve() {
    let small = || Container::busybox().memory_mib(128);
    for (container, pages) in [
        (small().annotation("io.runxc.dax", "off"), 1),
        (small(), BEYOND_THE_WINDOW / 4096),
    ] {
        let dir = scratch();
        make_memory(dir.path(), pages);
        let mut host = Peer::on_host(dir.path());
        host.store(1, 5);
        assert_has_a_copy(&mut Peer::inside(container, dir.path()), &mut host);
    }
    for line in ["pin 1", "load 8000000"] {
        let dir = scratch();
        let file = make_memory(dir.path(), 1);
        let mut guest = Peer::inside(small(), dir.path());
        guest.check("write 1 4", 4);
        guest.store(1, 5);
        let is_pinned = line.starts_with("pin");
        if !is_pinned {
            file.set_len(BEYOND_THE_WINDOW).unwrap();
        }
        guest.check(line, if is_pinned { 5 } else { 0 });
        assert_has_a_copy(&mut guest, &mut Peer::on_host(dir.path()));
    }
}

/// Its program takes lines from `ask`, which a checkpoint does not cut off.
fn start_detached(dir: &Path) -> (Container, Running) {
    make_memory(dir, 1);
    let script = "mkfifo /dev/in; shared_memory /data <>/dev/in >>/dev/out &
        echo ready; exec sleep 9999";
    let container = Container::busybox().bind(dir, "/data", "rw");
    let container = container.install("shared_memory").sh(script);
    let mut running = container.spawn();
    running.wait_for("ready");
    assert_eq!(ask(&container, "map 1"), "1");
    (container, running)
}

fn ask(container: &Container, line: &str) -> String {
    let wait = "until [ -s /dev/out ]; do sleep 0.1; done";
    let script = format!(": >/dev/out; echo {line} >/dev/in; {wait}; cat /dev/out");
    container.exec(&script).ok()
}

#[test]
fn it_is_shared_again_after_a_restore() {
    for size in [4096, 1 << 30] {
        let dir = scratch();
        let (container, _running) = start_detached(dir.path());
        container
            .exec(&format!("truncate -s {size} /data/memory"))
            .ok();
        assert_eq!(ask(&container, &format!("store {} 1", size / 8 - 1)), "1");
        assert_eq!(ask(&container, "store 0 1"), "1");
        container.command(&["checkpoint"]).run().ok();
        container.command(&["restore", "--detach"]).run().ok();
        let mut host = Peer::on_host(dir.path());
        host.store(1, 2);
        assert_eq!(ask(&container, "futex-store 0 3"), "0");
        assert_eq!(ask(&container, "load 1"), "2");
        host.finds(0, 3);
    }
}

#[test]
fn a_deleted_one_keeps_its_stores_through_a_restore() {
    let dir = scratch();
    let (container, _running) = start_detached(dir.path());
    container.exec("rm /data/memory").ok();
    assert_eq!(ask(&container, "store 0 1"), "1");
    container.command(&["checkpoint"]).run().ok();
    container.command(&["restore", "--detach"]).run().ok();
    assert_eq!(ask(&container, "store 1 2"), "2");
    assert_eq!(ask(&container, "load 0"), "1");
    assert_eq!(ask(&container, "read 1"), "2");
}

/// On a tmpfs, a store to a page that has been read leaves the host's times as they are.
#[test]
fn a_store_after_a_checkpoint_refuses_its_restore() {
    let dir = scratch();
    let (container, _running) = start_detached(dir.path());
    // A checkpoint trusts only times that are some seconds old.
    container.exec("sleep 4").ok();
    (container.command(&["checkpoint", "--leave-running"]).run()).ok();
    assert_eq!(ask(&container, "load 0"), "0");
    assert_eq!(ask(&container, "store 0 4"), "4");
    signal(container.helper("runxc:monitor").unwrap(), Signal::KILL);
    container.command(&["delete", "--force"]).run().ok();
    let restored = container.command(&["restore", "--detach"]).run();
    restored.fails_with("/data/memory has changed since the checkpoint");
    assert_eq!(fs::read(dir.path().join("memory")).unwrap()[0], 4);
}
