use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::virtio::driver::MEMORY;

#[test]
fn each_kind_of_change_is_counted_before_the_next_reply() {
    type Change = fn(&Path) -> io::Result<()>;
    fn elsewhere(path: &Path) -> PathBuf {
        path.ancestors().nth(3).unwrap().join("outside/link")
    }
    // Whether it shows in the file, and in its directory.
    let changes: [(&str, Change, [bool; 2]); 7] = [
        ("read", |path| fs::read(path).map(drop), [false, false]),
        ("write", |path| fs::write(path, "new"), [true, false]),
        (
            "chmod",
            |path| fs::set_permissions(path, Permissions::from_mode(0o600)),
            [true, false],
        ),
        (
            "link",
            |path| fs::hard_link(path, elsewhere(path)),
            [true, false],
        ),
        ("unlink", |path| fs::remove_file(path), [true, true]),
        (
            "move",
            |path| fs::rename(path, path.with_extension("moved")),
            [true, true],
        ),
        (
            "create",
            |path| fs::write(path.with_extension("new"), ""),
            [false, true],
        ),
    ];
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for (label, change, expected) in changes {
        let path = guest.path(label).join("file");
        fs::create_dir(guest.path(label)).unwrap();
        fs::write(&path, "old").unwrap();
        let directory = guest.lookup(ROOT, label).node;
        let file = guest.lookup(directory, "file");
        assert_ne!(file.flags & is::WATCHED, 0);
        let nodes = [file.node, directory];
        let before = nodes.map(|node| guest.changed(node));
        change(&path).unwrap();
        let found = [0, 1].map(|index| guest.changed(nodes[index]) > before[index]);
        assert_eq!(found, expected, "{label}");
    }
}

#[test]
fn the_guest_s_own_changes_are_not_counted_but_another_s_among_them_is() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let clock = guest.coherence().watches.clock();
    guest.queue_file(OWN, "a");
    guest.queue_write(OWN, 0, b"data");
    let (other, offset) = (OWN, OWN);
    guest.queue(
        Request {
            other,
            ..request(op::LINK, ROOT)
        },
        b"b\0",
    );
    guest.queue(
        Request {
            other: ROOT,
            offset,
            ..request(op::RENAME, ROOT)
        },
        b"b\0c\0",
    );
    guest.queue(
        Request {
            other,
            ..request(op::UNLINK, ROOT)
        },
        b"a\0",
    );
    let flags = ask::FOR_READING | ask::FOR_WRITING;
    guest.queue(
        Request {
            flags,
            ..request(op::RELEASE, OWN)
        },
        &[],
    );
    guest.wait();
    assert_eq!(fs::read(guest.path("c")).unwrap(), b"data");
    assert_eq!(guest.coherence().watches.clock(), clock);

    guest.queue_file(OWN + 2, "d");
    fs::write(guest.path("e"), "").unwrap();
    assert!(guest.changed(ROOT) > clock);
}

#[test]
fn a_queued_file_is_watched_once_its_batch_has_been_applied() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let nodes = [OWN + 1, OWN + 3];
    for node in nodes {
        guest.queue_file(node, &node.to_string());
        guest.queue_write(node, 0, b"data");
    }
    for node in nodes {
        let before = guest.changed(node);
        fs::write(guest.path(&node.to_string()), "new").unwrap();
        assert!(guest.changed(node) > before);
    }
}

#[test]
fn a_file_that_another_has_just_written_is_not_queued_for() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::write(guest.path("file"), "old").unwrap();
    let before = guest.lookup(ROOT, "file");
    assert_ne!(before.flags & is::QUEUEABLE, 0);
    assert_eq!(before.flags & is::PRIVATE, 0);
    fs::write(guest.path("file"), "new").unwrap();
    let after = guest.getattr(before.node).unwrap();
    assert_eq!(after.flags & is::QUEUEABLE, 0);
    assert!(after.quiet_since > before.quiet_since);
}

/// Looks up as many new names in `dir` as the VM has watches.
pub(super) fn fill(guest: &mut Guest, dir: &str, make: fn(&Path)) -> Vec<u64> {
    let node = guest.lookup(ROOT, dir).node;
    let paths = Vec::from_iter((0..MEMORY >> 16).map(|n| guest.path(&format!("{dir}/{n}"))));
    paths.iter().for_each(|path| make(path));
    let lookup = |number: usize| guest.lookup(node, &number.to_string()).node;
    (0..paths.len()).map(lookup).collect()
}

#[test]
fn the_oldest_files_watch_makes_way_and_no_directory_is_asked_about_for_that() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::create_dir(guest.path("d")).unwrap();
    let files = fill(&mut guest, "d", |path| fs::write(path, "").unwrap());
    let (directory, watches) = (guest.lookup(ROOT, "d").node, &guest.coherence().watches);
    assert!(watches.status(files[0]).is_none() && watches.status(directory).is_some());
    assert!(guest.changed(files[0]) > guest.changed(directory));
    let clock = watches.clock();
    assert_ne!(guest.getattr(files[0]).unwrap().flags & is::WATCHED, 0);
    assert_eq!(watches.clock(), clock, "there is room");
}

#[test]
fn directories_make_way_too_once_they_are_the_most() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::create_dir(guest.path("d")).unwrap();
    let directories = fill(&mut guest, "d", |path| fs::create_dir(path).unwrap());
    let watches = &guest.coherence().watches;
    assert!(watches.status(directories[0]).is_none());
    assert!(watches.status(*directories.last().unwrap()).is_some());
}

#[test]
fn a_look_ahead_in_the_guests_own_directory_finds_what_the_host_has_put_there() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let mut make = |parent, kind, text| {
        let mode = kind | 0o755;
        let make = request(op::MAKE, parent);
        let reply = guest.call(Request { mode, ..make }, &name(text));
        reply.unwrap().attr.node
    };
    let directory = make(ROOT, libc::S_IFDIR, "d");
    let file = make(directory, libc::S_IFREG, "f");
    let look_ahead = |guest: &mut Guest| {
        let (flags, lookup) = (ask::AHEAD, request(op::LOOKUP, directory));
        let request = encode(Request { flags, ..lookup }, &name("f"));
        let room = [size_of::<wire::Reply>(), size_of::<wire::Attr>()];
        let reply = guest.client.exchange(&request, &room).unwrap();
        parse::<wire::Attr>(&reply[room[0]..])
    };
    assert_eq!(look_ahead(&mut guest).node, file);
    fs::write(guest.path("other"), "four").unwrap();
    fs::rename(guest.path("other"), guest.path("d/f")).unwrap();
    guest.wait();
    let found = look_ahead(&mut guest);
    assert!(found.node != file && found.size == 4);
}

#[test]
fn one_pass_hears_any_number_of_the_longest_events() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::write(guest.path("last"), "").unwrap();
    let (node, watches) = (guest.lookup(ROOT, "last").node, &guest.coherence().watches);
    for count in 0..70 {
        let before = guest.changed(node);
        for number in 0..count {
            fs::create_dir(guest.path(&format!("{:0255}", 100 * count + number))).unwrap();
        }
        fs::write(guest.path("last"), "").unwrap();
        watches.catch_up();
        let after: u64 = guest.client.driver.peek(PAGE + page::slot(node));
        assert!(after > before, "{count}");
    }
}

#[test]
fn a_sync_can_answer_with_the_attributes() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    guest.queue_file(OWN, "f");
    guest.queue_write(OWN, 0, b"four");
    for (flags, expected) in [(0, (0, 0)), (ask::WITH_ATTRIBUTES, (OWN, 4))] {
        let sync = request(op::FSYNC, OWN);
        let attr = guest.call(Request { flags, ..sync }, &[]).unwrap().attr;
        assert_eq!((attr.node, attr.size), expected);
    }
}

#[test]
fn a_subscriber_hears_of_others_changes_and_of_an_overflow() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    guest.call(request(op::SUBSCRIBE, ROOT), &[]).unwrap();
    guest.queue_file(OWN, "own");
    guest.queue_write(OWN, 0, b"data");
    guest.wait();
    fs::create_dir(guest.path("new")).unwrap();
    let events = |guest: &mut Guest| {
        guest.client.driver.offer(0, &[], &[1 << 20]);
        guest.wait();
        guest.client.driver.take(0).unwrap()
    };
    let made = u64::from(libc::IN_CREATE | libc::IN_ISDIR);
    assert_eq!(
        events(&mut guest),
        [ROOT, made, 8, 0x77_65_6e]
            .map(u64::to_le_bytes)
            .as_flattened()
    );

    for _ in 0..10_000 {
        fs::remove_dir(guest.path("new")).unwrap();
        fs::create_dir(guest.path("new")).unwrap();
    }
    events(&mut guest);
    let overflow = [ROOT, libc::IN_Q_OVERFLOW.into(), 0].map(u64::to_le_bytes);
    assert_eq!(events(&mut guest), overflow.as_flattened());
}
