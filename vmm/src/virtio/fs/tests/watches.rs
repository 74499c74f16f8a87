use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::super::freshness::SETTLING;
use super::*;
use crate::virtio::driver::MEMORY;

/// A client whose share holds these files, each in a directory of its name, and at rest.
fn settled(dir: &TempDir, names: &[&str]) -> Client {
    // The server's thread inherits this, as it does in the monitor.
    crate::thread::block_signals();
    let client = Client::new(dir);
    for name in names {
        fs::create_dir(client.share.join(name)).unwrap();
        fs::write(client.path(name), "old").unwrap();
    }
    thread::sleep(SETTLING);
    client.listen();
    client
}

impl Client {
    fn path(&self, name: &str) -> PathBuf {
        self.share.join(name).join("file")
    }

    /// Returns the handle, and whether it is watched.
    fn keep(&mut self, name: &str, counter: u64) -> (u64, bool) {
        let dir = self.lookup(ROOT, name).unwrap();
        let node = self.lookup(dir, "file").unwrap();
        let reply = self.call_by_number(OPEN_TO_KEEP, node, &[&counter.to_le_bytes()]);
        let reply: OpenOut = parse(&reply.unwrap());
        (reply.fh, reply.open_flags & WATCHED != 0)
    }

    fn count(&self) -> u32 {
        self.driver.peek(COUNTER)
    }
}

#[test]
fn each_kind_of_change_is_counted_before_the_call_that_makes_it_returns() {
    type Change = fn(&Path) -> io::Result<()>;
    let changes: [(&str, Change); 6] = [
        ("write", |path| fs::write(path, "new")),
        ("truncate", |path| {
            File::options().write(true).open(path)?.set_len(1)
        }),
        ("chmod", |path| {
            fs::set_permissions(path, Permissions::from_mode(0o600))
        }),
        ("unlink", |path| fs::remove_file(path)),
        ("move", |path| {
            fs::rename(path, path.parent().unwrap().with_file_name("moved"))
        }),
        ("replace", |path| {
            fs::rename(path.parent().unwrap().with_file_name("moved"), path)
        }),
    ];
    let dir = scratch();
    let mut client = settled(&dir, &changes.map(|change| change.0));
    for (name, change) in changes {
        let (handle, is_watched) = client.keep(name, COUNTER);
        let before = client.count();
        assert!(is_watched, "{name}");
        fs::read(client.path(name)).unwrap();
        assert_eq!(client.count(), before, "{name}: a read was counted");
        change(&client.path(name)).unwrap();
        assert_ne!(client.count(), before, "{name}");
        client.release(handle);
    }
}

#[test]
fn a_change_is_counted_before_the_file_server_s_next_reply() {
    let dir = scratch();
    let mut client = settled(&dir, &["a"]);
    assert!(client.keep("a", COUNTER).1);
    crate::thread::block_signals();
    fs::write(client.path("a"), "new").unwrap();
    assert_eq!(client.count(), 0);
    client.getattr(ROOT).unwrap();
    assert_eq!(client.count(), 1);
}

#[test]
fn a_file_is_opened_but_not_watched_if_a_change_could_go_uncounted() {
    let dir = scratch();
    let mut client = settled(&dir, &["linked", "fresh", "a", "b"]);
    fs::hard_link(client.path("linked"), dir.path().join("outside/link")).unwrap();
    thread::sleep(SETTLING);
    fs::write(client.path("fresh"), "old").unwrap();
    let mut assert_unwatched = |name, counter| {
        let (handle, is_watched) = client.keep(name, counter);
        assert!(!is_watched, "{name} at {counter:#x}");
        assert_eq!(client.read(handle, 0).unwrap(), b"old");
    };
    assert_unwatched("linked", COUNTER);
    assert_unwatched("fresh", COUNTER);
    for counter in [COUNTER + 1, MEMORY, u64::MAX] {
        assert_unwatched("a", counter);
    }

    // These limits allow one watch.
    let (first, is_watched) = client.keep("a", COUNTER);
    assert!(is_watched && !client.keep("b", COUNTER).1);
    client.release(first);
    assert!(client.keep("b", COUNTER).1);
}

#[test]
fn a_second_handle_outlives_the_first_and_the_file_s_name() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (_, first) = client.create(ROOT, "file", 0o644).unwrap();
    client.write(first, 0, 0, b"data").unwrap();
    fs::remove_file(client.share.join("file")).unwrap();
    let again = |client: &mut Client| client.call_by_number(OPEN_AGAIN, 0, &[&first.to_le_bytes()]);
    let second = parse::<OpenOut>(&again(&mut client).unwrap()).fh;
    client.release(first);
    assert_eq!(client.read(second, 0).unwrap(), b"data");
    assert_eq!(client.write(second, 0, 0, b"more"), Err(libc::EBADF));
    assert_eq!(again(&mut client), Err(libc::EBADF));
}
