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

#[test]
fn the_oldest_watch_makes_way_and_the_guest_is_told() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let clock = guest.changed(ROOT);
    for number in 0..MEMORY >> 16 {
        assert_eq!(guest.changed(ROOT), clock);
        guest.queue_file(OWN + number, &number.to_string());
        let flags = ask::FOR_READING | ask::FOR_WRITING;
        guest.queue(
            Request {
                flags,
                ..request(op::RELEASE, OWN + number)
            },
            &[],
        );
    }
    assert!(guest.changed(ROOT) > clock);
    assert!(guest.coherence().watches.status(ROOT).is_none());
    assert_ne!(guest.getattr(ROOT).unwrap().flags & is::WATCHED, 0);

    let clock = guest.coherence().watches.clock();
    guest.queue_file(OWN + (MEMORY >> 16), "next");
    guest.wait();
    assert_eq!(guest.coherence().watches.clock(), clock, "there is room");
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
