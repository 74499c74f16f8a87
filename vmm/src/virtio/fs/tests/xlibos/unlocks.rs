use libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use super::request_port::make_file;
use super::*;
use crate::virtio::fs::xlibos::wire::port;

impl Guest {
    /// Returns the node, and the answer to opening it for locks.
    fn make_and_open(&mut self, text: &str) -> (u64, wire::Reply) {
        let node = self.call(make_file(), &name(text)).unwrap().attr.node;
        (node, self.open_for_locks(node))
    }

    fn open_for_locks(&mut self, node: u64) -> wire::Reply {
        let (mode, open) = (libc::O_RDWR as u32, request(op::OPEN, node));
        self.call(Request { mode, ..open }, &[]).unwrap()
    }

    /// Returns the record, and the host's own descriptor.
    fn lock_and_queue_unlock(&mut self) -> (Request, File) {
        let (node, opened) = self.make_and_open("file");
        let [lock, unlock] = [F_WRLCK, F_UNLCK].map(|kind| lock(node, opened.value, kind));
        self.call(lock, &[]).unwrap();
        self.queue(unlock, &[]);
        (unlock, File::open(self.path("file")).unwrap())
    }

    /// Says whether it was in time.
    fn withdraw(&self, place: u64) -> bool {
        let (driver, word) = (&self.client.driver, RING + place + 4);
        let old: u32 = driver.peek(word);
        driver.poke(word, op::NOTHING);
        old == op::LOCK
    }
}

fn lock(node: u64, handle: u64, kind: i32) -> Request {
    Request {
        other: handle,
        mode: kind as u32,
        ..request(op::LOCK, node)
    }
}

#[test]
fn a_file_is_the_guests_alone_from_its_making_until_anothers_open() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (node, opened) = guest.make_and_open("file");
    let (before, lock) = (guest.changed(node), lock(node, opened.value, F_WRLCK));
    guest.queue_write(node, 0, b"data");
    // Each of these has the server open it again.
    for op in [op::HOLD, op::MAP] {
        let flags = ask::FOR_READING | ask::FOR_WRITING;
        let reopen = request(op, node);
        guest.call(Request { flags, ..reopen }, &[]).unwrap();
    }
    for _ in 0..2 {
        assert_eq!(guest.call(lock, &[1; 8]).unwrap().flags, is::ALONE);
    }
    assert_eq!((opened.flags, guest.changed(node)), (is::ALONE, before));

    File::open(guest.path("file")).unwrap();
    assert!(guest.changed(node) > before);
    assert_eq!(guest.call(lock, &[1; 8]).unwrap().flags, 0);

    fs::write(guest.path("theirs"), "").unwrap();
    let theirs = guest.lookup(ROOT, "theirs").node;
    assert_eq!(guest.open_for_locks(theirs).flags, 0);
}

#[test]
fn a_reader_of_a_file_without_locks_changes_nothing_and_is_soon_heard_no_more() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let node = guest.call(make_file(), b"file\0").unwrap().attr.node;
    let before = guest.changed(node);
    File::open(guest.path("file")).unwrap();
    assert_eq!(guest.changed(node), before);
    assert_eq!(guest.open_for_locks(node).flags, 0);

    let watches = guest.coherence().watches.clone();
    let mut stays_watched = |opens| {
        for _ in 0..opens {
            File::open(guest.path("file")).unwrap();
            guest.wait();
        }
        let is_watched = watches.status(node).is_some();
        guest.getattr(node).unwrap();
        is_watched
    };
    assert_eq!([10, 20].map(&mut stays_watched), [false, true]);
}

#[test]
fn a_queued_unlock_belongs_to_the_side_that_takes_it_first() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (unlock, host) = guest.lock_and_queue_unlock();
    assert!(guest.withdraw(0));
    guest.wait();
    assert!(host.try_lock_shared().is_err());

    let place = guest.head;
    guest.queue(lock(unlock.node, unlock.other, F_RDLCK), &[]);
    guest.wait();
    assert!(!guest.withdraw(place));
    assert!(host.try_lock().is_err());
    host.try_lock_shared().unwrap();
}

#[test]
fn a_write_at_the_port_passes_a_queued_unlock_if_it_asks_to() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (unlock, host) = guest.lock_and_queue_unlock();
    for (flags, data) in [(ask::PASSES_LOCKS, *b"one"), (0, *b"two")] {
        guest.client.driver.poke(BUFFER + port::DATA as u64, data);
        let write = Request {
            flags,
            size: 3,
            ..request(op::WRITE, unlock.node)
        };
        assert_eq!(guest.by_port(write, &[]).unwrap().value, 3);
        assert_eq!(fs::read(guest.path("file")).unwrap(), data);
        assert_eq!(host.try_lock().is_ok(), flags == 0);
    }
}
