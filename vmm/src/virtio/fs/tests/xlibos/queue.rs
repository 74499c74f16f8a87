use super::*;
use crate::virtio::Vsock;
use crate::virtio::mmio::QUEUE_NOTIFY;

#[test]
fn it_is_applied_by_a_timer_that_then_stops() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    guest.queue_file(OWN, "file");
    for (offset, data) in [(0, "one "), (4, "two "), (0, "ONE"), (8, "three")] {
        guest.queue_write(OWN, offset, data.as_bytes());
    }
    let driver = &guest.client.driver;
    driver.poke(PAGE + page::IS_AWAKE, 1u64);
    driver.set(QUEUE_NOTIFY, 0);
    while driver.peek::<u64>(PAGE + page::IS_AWAKE) != 0 {
        driver.settle().unwrap();
    }
    assert_eq!(fs::read(guest.path("file")).unwrap(), b"ONE two three");
    assert_eq!(driver.peek::<u64>(PAGE + page::TAIL), guest.head);
}

#[test]
fn nothing_leaves_the_vm_before_the_writes_that_came_first() {
    const TX: usize = 1;
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let mut vsock = Driver::new(Kind::Devices, |watcher, _| {
        Vsock::new(Default::default(), watcher)
    });
    vsock.transport.follow(&guest.coherence());
    vsock.start(0);
    let mut send = || {
        vsock.offer(TX, &[&[0; 44]], &[]);
        vsock.settle().unwrap();
        vsock.take(TX).is_some()
    };
    assert!(send());
    guest.queue_file(OWN, "file");
    assert!(!send());

    // The device has asked for the queue, and is told in turn.
    guest.client.driver.settle().unwrap();
    assert!(guest.path("file").exists());
    guest.queue_file(OWN + 1, "later");
    vsock.settle().unwrap();
    assert!(vsock.take(TX).is_some());
}

#[test]
fn a_closing_device_applies_it() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    guest.queue_file(OWN, "file");
    guest.queue_write(OWN, 0, b"last words");
    guest.client.driver.transport.close();
    assert_eq!(fs::read(guest.path("file")).unwrap(), b"last words");
}

#[test]
fn a_failure_is_told_once_is_logged_and_keeps_the_file_from_replacing_another() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::write(guest.path("whole"), "whole").unwrap();
    guest.queue_file(OWN, "new");
    let clock = guest.changed(OWN);
    guest.queue_write(OWN, i64::MAX as u64, b"too far");
    let rename = Request {
        other: ROOT,
        offset: OWN,
        ..request(op::RENAME, ROOT)
    };
    guest.queue(rename, b"new\0whole\0");
    assert!(guest.changed(OWN) > clock);
    assert_eq!(fs::read(guest.path("whole")).unwrap(), b"whole");
    let errors = [(); 2].map(|()| guest.getattr(OWN).unwrap().late_error);
    assert_eq!(errors, [libc::EINVAL as u32, 0]);
    let log = (guest.client.driver.transport).with(|fs: &mut Fs| fs.take_lost_changes());
    assert!(
        log[0].starts_with("a change to \"new\" was lost: Invalid argument"),
        "{log:?}"
    );
}

#[test]
fn a_run_of_removals_is_neither_counted_nor_told_to_a_subscriber() {
    for subscribes in [false, true] {
        let dir = scratch();
        let mut guest = Guest::new(&dir);
        let files = [(OWN, "a"), (OWN + 2, "b"), (OWN + 4, "c")];
        for (node, text) in files {
            guest.queue_file(node, text);
        }
        guest.wait();
        if subscribes {
            guest.call(request(op::SUBSCRIBE, ROOT), &[]).unwrap();
        }
        let watches = &guest.coherence().watches;
        let clock = watches.clock();
        for (other, text) in files {
            guest.queue_write(other, 0, b"data");
            let (flags, unlink) = (ask::LAST_USE, request(op::UNLINK, ROOT));
            let unlink = Request {
                other,
                flags,
                ..unlink
            };
            guest.queue(unlink, &name(text));
        }
        guest.wait();
        assert!(files.iter().all(|(_, text)| !guest.path(text).exists()));
        assert_eq!((watches.clock(), watches.has_events()), (clock, false));
    }
}

#[test]
fn a_directory_that_could_not_be_removed_is_counted() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::create_dir_all(guest.path("d/theirs")).unwrap();
    let other = guest.lookup(ROOT, "d").node;
    let before = guest.changed(other);
    let rmdir = Request {
        other,
        size: 1,
        mode: libc::S_IFDIR,
        flags: ask::LAST_USE,
        ..request(op::UNLINK, ROOT)
    };
    guest.queue(rmdir, b"d\0");
    assert!(guest.changed(other) > before);
    assert!(guest.path("d/theirs").exists());
}

#[test]
fn an_impossible_record_ends_the_vm() {
    let record = |op, len| Request {
        len,
        ..request(op, ROOT)
    };
    for request in [
        record(op::WRITE, 0),
        record(op::WRITE, 65),
        record(op::HELLO, 64),
    ] {
        let dir = scratch();
        let mut guest = Guest::new(&dir);
        guest.queue_raw(request.as_slice());
        guest.coherence().queue.hurry();
        let reason = guest.client.driver.settle().unwrap_err().to_string();
        assert!(reason.ends_with("an impossible length or kind"), "{reason}");
        assert!(guest.coherence().queue.flush());
    }
}

#[test]
fn a_restored_guest_has_its_files_open_and_asks_about_all_again() {
    let dir = scratch();
    let mut old = Guest::new(&dir);
    old.queue_file(OWN, "file");
    let clock = old.changed(OWN);
    let client = Client::unmounted(dir.path(), File::open("/proc/self/fd").unwrap());
    let mut new = Guest { client, ..old };
    new.client.driver.resume(&old.client.driver);
    fs::rename(new.path("file"), new.path("moved")).unwrap();
    new.queue_write(OWN, 0, b"data");
    assert!(new.changed(OWN) > clock);
    assert_eq!(fs::read(new.path("moved")).unwrap(), b"data");
}
