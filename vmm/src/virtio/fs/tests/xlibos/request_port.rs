use std::sync::mpsc::{Receiver, Sender, channel};

use super::*;
use crate::ExitReason;
use crate::virtio::driver::{MEMORY, confine};
use crate::virtio::fs::xlibos::wire::port;

pub(super) const BUFFER: u64 = RING + RING_SIZE;

type Outcome = Result<Option<u32>, ExitReason>;

/// Reads the port under a vCPU's allowlist.
pub(super) struct Vcpu(Sender<RequestPort>, Receiver<Outcome>);

impl Vcpu {
    pub(super) fn start() -> Self {
        let ((ask, asked), (tell, told)) = (channel::<RequestPort>(), channel());
        thread::spawn(move || {
            // SAFETY: gives this thread its own umask and directory, as a vCPU's has.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_FS) }, 0);
            confine(Kind::VcpuWithFiles);
            (asked.into_iter()).for_each(|port| tell.send(port.read()).unwrap());
        });
        Self(ask, told)
    }
}

impl Guest {
    /// Each read has a whole allowance, however slow the last was.
    pub(super) fn read_port(&self, bytes: &[u8]) -> Outcome {
        let (driver, place) = (&self.client.driver, BUFFER + port::REQUEST as u64);
        (driver.memory.write_slice(bytes, GuestAddress(place))).unwrap();
        let port = driver.transport.with(|fs: &mut Fs| fs.request_port());
        self.vcpu.0.send(port).unwrap();
        self.vcpu.1.recv().unwrap()
    }

    pub(super) fn by_port(&self, request: Request, parts: &[u8]) -> Option<wire::Reply> {
        self.read_port(&encode(request, parts)).unwrap()?;
        Some(self.client.driver.peek(BUFFER))
    }

    fn slot(&self, node: u64) -> u64 {
        self.client.driver.peek(PAGE + page::slot(node))
    }
}

pub(super) fn make_file() -> Request {
    Request {
        mode: libc::S_IFREG | 0o644,
        ..request(op::MAKE, ROOT)
    }
}

#[test]
fn a_request_comes_after_the_queue_and_its_reply_after_the_others_changes() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::write(guest.path("theirs"), "old").unwrap();
    let theirs = guest.lookup(ROOT, "theirs").node;
    let (root, before) = (guest.slot(ROOT), guest.slot(theirs));
    guest.queue_file(OWN, "first");
    fs::write(guest.path("theirs"), "new").unwrap();
    let errors = ["first", "second"].map(|it| guest.by_port(make_file(), &name(it)).unwrap().error);
    assert_eq!(errors, [libc::EEXIST as u32, 0]);
    assert!(guest.slot(theirs) > before);
    assert_eq!(guest.slot(ROOT), root, "its own changes are not counted");

    fs::write(guest.path("third"), "").unwrap();
    guest.by_port(request(op::STATFS, ROOT), &[]).unwrap();
    assert!(guest.slot(ROOT) > root);
}

#[test]
fn a_name_that_another_has_just_removed_and_made_again_is_counted() {
    let dir = scratch();
    let guest = Guest::new(&dir);
    let other = guest.by_port(make_file(), b"f\0").unwrap().attr.node;
    let before = guest.slot(ROOT);
    fs::remove_file(guest.path("f")).unwrap();
    fs::write(guest.path("f"), "").unwrap();
    let unlink = Request {
        other,
        flags: ask::LAST_USE,
        ..request(op::UNLINK, ROOT)
    };
    assert_eq!(guest.by_port(unlink, b"f\0").unwrap().error, 0);
    assert!(guest.slot(ROOT) > before);
}

#[test]
fn a_removal_ends_a_watch_unless_the_guest_has_subscribed() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for subscribes in [false, true] {
        let other = guest.by_port(make_file(), b"f\0").unwrap().attr.node;
        if subscribes {
            guest.call(request(op::SUBSCRIBE, other), &[]).unwrap();
        }
        let (watches, flags) = (&guest.coherence().watches, ask::LAST_USE);
        let (clock, unlink) = (watches.clock(), request(op::UNLINK, ROOT));
        let unlink = Request {
            other,
            flags,
            ..unlink
        };
        guest.by_port(unlink, b"f\0").unwrap();
        assert_eq!(watches.status(other).is_some(), subscribes);
        assert_eq!(watches.clock(), clock);
    }
}

#[test]
fn a_removal_forgets_the_file_unless_the_guest_hears_that_it_failed() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for (text, is_queued, is_kept) in [
        ("a", false, false),
        ("no", false, true),
        ("no", true, false),
    ] {
        let other = guest.by_port(make_file(), b"a\0").unwrap().attr.node;
        let (flags, release) = (
            ask::FOR_READING | ask::FOR_WRITING,
            request(op::RELEASE, other),
        );
        guest.queue(Request { flags, ..release }, &[]);
        let unlink = Request {
            other,
            size: 1,
            flags: ask::LAST_USE,
            ..request(op::UNLINK, ROOT)
        };
        match is_queued {
            true => guest.queue(unlink, &name(text)),
            false => _ = guest.by_port(unlink, &name(text)).unwrap(),
        }
        assert_eq!(guest.getattr(other).is_ok(), is_kept, "{text}, {is_queued}");
        assert_eq!(fs::remove_file(guest.path("a")).is_ok(), text == "no");
    }
}

#[test]
fn data_stays_within_the_room_that_the_guest_gives_and_the_buffer() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    std::os::unix::fs::symlink("target", guest.path("link")).unwrap();
    let link = guest.lookup(ROOT, "link").node;
    for (size, expected) in [(3, b"tar\0\0\0"), (u64::MAX, b"target")] {
        let read = request(op::READLINK, link);
        let len = guest.read_port(&encode(Request { size, ..read }, &[]));
        assert_eq!(len, Ok(Some(size.min(6) as u32)));
        let data: [u8; 6] = guest.client.driver.peek(BUFFER + port::DATA as u64);
        assert_eq!(&data, expected);
    }
}

#[test]
fn a_read_gives_no_more_than_the_buffer_holds() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let contents = Vec::from_iter((0..100_000u32).map(|place| (place % 251) as u8));
    fs::write(guest.path("f"), &contents).unwrap();
    let read = request(op::READ, guest.lookup(ROOT, "f").node);
    for (offset, size, len) in [(1, 10, 10), (5, u64::MAX, 65_536), (99_000, 4096, 1000)] {
        let read = Request {
            offset,
            size,
            ..read
        };
        assert_eq!(guest.read_port(&encode(read, &[])), Ok(Some(len as u32)));
        let (mut data, place) = (vec![0; len], GuestAddress(BUFFER + port::DATA as u64));
        (guest.client.driver.memory.read_slice(&mut data, place)).unwrap();
        assert!(data == contents[offset as usize..][..len], "at {offset}");
    }
}

#[test]
fn a_fetch_says_which_files_had_their_size_and_is_bounded() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::write(guest.path("f"), "data").unwrap();
    let node = guest.lookup(ROOT, "f").node;
    let fetch = |files: &[[u64; 2]]| {
        let parts = Vec::from_iter(files.concat().into_iter().flat_map(u64::to_le_bytes));
        let (size, fetch) = (u64::MAX, request(op::FETCH, ROOT));
        let reply = guest.by_port(Request { size, ..fetch }, &parts).unwrap();
        (reply.error as i32, reply.value)
    };
    let files = [[node, 3], [OWN, 4], [node, 4097], [node, 4]];
    assert_eq!(fetch(&files), (0, 0b1000));
    let data: [u8; 4] = (guest.client.driver).peek(BUFFER + port::DATA as u64 + 4 * 4096);
    assert_eq!(&data, b"data");
    assert_eq!(fetch(&[[node, 0]; 100]), (0, 0xffff));
    assert_eq!(fetch(&[[node, u64::MAX]]), (libc::EINVAL, 0));
}

#[test]
fn only_a_listing_may_overtake_the_queue() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for (op, flags, node, overtakes) in [
        (op::LIST, 0, OWN, false),
        (op::GETATTR, ask::OVERTAKES, OWN + 2, false),
        (op::LIST, ask::OVERTAKES, OWN + 4, true),
    ] {
        guest.queue_file(node, &node.to_string());
        let request = request(op, ROOT);
        guest.by_port(Request { flags, ..request }, &[]).unwrap();
        assert_eq!(guest.coherence().queue.pending().is_some(), overtakes);
    }
}

#[test]
fn what_could_take_long_is_declined() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let ahead = Request {
        flags: ask::AHEAD,
        ..request(op::LOOKUP, ROOT)
    };
    let long = [op::HELLO, op::FSYNC, op::COPY, op::FALLOCATE].map(|op| request(op, ROOT));
    for request in long.into_iter().chain([ahead, request(op::GETATTR, 77)]) {
        assert!(guest.by_port(request, b"f\0").is_none(), "{request:?}");
    }

    let getattr = request(op::GETATTR, ROOT);
    let service = guest.port().0;
    let file_thread = service.turn.read();
    assert!(guest.by_port(getattr, &[]).is_none());
    drop(file_thread);
    for address in [0, MEMORY - 4096, u64::MAX] {
        guest.client.driver.poke(PAGE + page::PORT, address);
        assert!(guest.by_port(getattr, &[]).is_none());
    }
    guest.mount();
    assert!(guest.by_port(getattr, &[]).is_some());
    let (session, sharing) = (&service.requests.session, nodes::Sharing::Remote);
    (session
        .tables()
        .nodes
        .get(ROOT)
        .unwrap()
        .file_system
        .as_mut())
    .unwrap()
    .sharing = sharing;
    assert!(guest.by_port(getattr, &[]).is_none());
}

#[test]
fn a_directory_that_has_lost_its_descriptor_is_still_served() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::create_dir_all(guest.path("a/b/c")).unwrap();
    let deepest = (["a", "b", "c"].iter()).fold(ROOT, |dir, name| guest.lookup(dir, name).node);
    for round in 0..3 {
        for other in (0..3 * LIMITS.idle_descriptors).map(|n| format!("{round}.{n}")) {
            fs::write(guest.path(&other), "").unwrap();
            guest.lookup(ROOT, &other);
        }
        for op in [op::STATFS, op::GETATTR, op::STATFS] {
            assert!(guest.by_port(request(op, deepest), &[]).is_some());
        }
    }

    // As after the revival of a mount's root.
    let (service, statfs) = (guest.port().0, request(op::STATFS, ROOT));
    let session = &service.requests.session;
    session.tables().nodes.get(ROOT).unwrap().file_system = None;
    assert!(guest.by_port(statfs, &[]).is_none());
    guest.call(statfs, &[]).unwrap();
    assert!(guest.by_port(statfs, &[]).is_some());
}

#[test]
fn a_damaged_queue_ends_the_vm() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    guest.queue(request(op::FSYNC, ROOT), &[]);
    let reason = (guest.read_port(&encode(request(op::GETATTR, ROOT), &[]))).unwrap_err();
    assert!(reason.to_string().contains("virtio-fs"), "{reason}");
}

#[test]
fn the_file_thread_hears_of_changes_again_after_a_request() {
    let dir = scratch();
    let guest = Guest::new(&dir);
    guest.by_port(request(op::GETATTR, ROOT), &[]).unwrap();
    let before = guest.slot(ROOT);
    fs::write(guest.path("new"), "").unwrap();
    let is_counted = |_| {
        thread::sleep(Duration::from_millis(1));
        guest.client.driver.settle().unwrap();
        guest.slot(ROOT) > before
    };
    assert!((0..30_000).any(is_counted));
}

#[test]
fn a_migration_sends_the_buffer_again() {
    let dir = scratch();
    let guest = Guest::new(&dir);
    let (transport, pages) = (&guest.client.driver.transport, MEMORY / 4096);
    transport.track(true);
    let mut written = crate::pages::PageSet::new(pages);
    transport.collect_writes(&mut written);
    let mut buffer = BUFFER / 4096..(BUFFER + page::PORT_LEN) / 4096;
    assert!(buffer.all(|page| written.contains(page)));
}
