use super::watches::fill;
use super::*;

/// Returns the nodes that take the watches.
fn crowd(guest: &mut Guest) -> Vec<u64> {
    fs::create_dir(guest.path("crowd")).unwrap();
    fill(guest, "crowd", |path| fs::write(path, "").unwrap())
}

fn glance(guest: &Guest, op: u32, node: u64, text: &str) -> wire::Reply {
    let request = Request {
        flags: ask::MAY_GLANCE,
        ..request(op, node)
    };
    guest.by_port(request, &name(text)).unwrap()
}

fn holds(guest: &Guest, attr: &wire::Attr) -> bool {
    assert_eq!(attr.flags & (is::GLANCED | is::WATCHED), is::GLANCED);
    guest.client.driver.peek::<u64>(PAGE + page::GLANCE) == attr.quiet_since
}

#[test]
fn a_glance_holds_until_anything_else_comes_in() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    crowd(&mut guest);
    fs::write(guest.path("f"), "old").unwrap();
    let news: [fn(&mut Guest); 4] = [
        |guest| guest.wait(),
        |guest| guest.coherence().watches.catch_up(),
        |guest| _ = guest.by_port(request(op::STATFS, ROOT), &[]),
        |guest| _ = glance(guest, op::LOOKUP, ROOT, "f"),
    ];
    for tell in news {
        let attr = glance(&guest, op::LOOKUP, ROOT, "f").attr;
        assert!(holds(&guest, &attr));
        tell(&mut guest);
        assert!(!holds(&guest, &attr));
    }
}

#[test]
fn a_file_gets_a_watch_while_there_is_room_or_when_it_is_used() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for name in ["early", "opened", "polled"] {
        fs::write(guest.path(name), "old").unwrap();
    }
    let is_watched = |reply: wire::Reply| reply.attr.flags & is::WATCHED != 0;
    let early = glance(&guest, op::LOOKUP, ROOT, "early");
    assert!(is_watched(early) && early.flags == 0);

    let crowd = crowd(&mut guest);
    let [opened, polled] = ["opened", "polled"].map(|it| glance(&guest, op::LOOKUP, ROOT, it));
    assert!(!is_watched(opened) && opened.flags == is::CROWDED);
    assert_ne!(
        guest.getattr(opened.attr.node).unwrap().flags & is::WATCHED,
        0
    );

    for node in crowd {
        let forget = request(op::FORGET, node);
        guest.queue(Request { size: 1, ..forget }, &[]);
    }
    fs::write(guest.path("polled"), "longer").unwrap();
    let polls = [(); 3].map(|()| glance(&guest, op::GETATTR, polled.attr.node, ""));
    assert_eq!(polls.map(is_watched), [false, false, true]);
    assert_eq!(polls.map(|poll| poll.attr.size), [6; 3]);
}

#[test]
fn only_a_regular_file_with_one_name_is_glanced_at() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    crowd(&mut guest);
    fs::write(guest.path("linked"), "").unwrap();
    fs::hard_link(guest.path("linked"), guest.path("twice")).unwrap();
    fs::create_dir(guest.path("directory")).unwrap();
    std::os::unix::fs::symlink("../outside/secret", guest.path("link")).unwrap();
    for name in ["linked", "directory", "link"] {
        let flags = glance(&guest, op::LOOKUP, ROOT, name).attr.flags;
        assert_eq!(flags & (is::GLANCED | is::WATCHED), is::WATCHED, "{name}");
    }
    for (name, error) in [("../outside/secret", libc::EINVAL), ("no", libc::ENOENT)] {
        assert_eq!(glance(&guest, op::LOOKUP, ROOT, name).error, error as u32);
    }
}

#[test]
fn a_file_that_has_taken_the_name_is_another_node() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    crowd(&mut guest);
    fs::write(guest.path("f"), "old").unwrap();
    let old = glance(&guest, op::LOOKUP, ROOT, "f").attr.node;
    fs::write(guest.path("new"), "longer").unwrap();
    fs::rename(guest.path("new"), guest.path("f")).unwrap();
    let error = glance(&guest, op::GETATTR, old, "").error;
    assert_eq!(error, libc::ESTALE as u32);
    let new = glance(&guest, op::LOOKUP, ROOT, "f").attr;
    assert!(new.node != old && new.size == 6);
}
