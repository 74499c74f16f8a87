use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn what_the_guest_writes_and_syncs_is_on_the_host() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (_, fh) = client.create(ROOT, "file", 0o640).unwrap();
    client.write(fh, 2, 0, b"data").unwrap();
    client
        .call(
            Opcode::Fsync,
            0,
            &[FsyncIn {
                fh,
                ..Default::default()
            }
            .as_slice()],
        )
        .unwrap();
    assert_eq!(fs::read(client.share.join("file")).unwrap(), b"\0\0data");
    assert_eq!(client.read(fh, 3).unwrap(), b"ata");
    assert_eq!(
        client.share.join("file").metadata().unwrap().mode(),
        0o100_640
    );
}

#[test]
fn a_tree_far_beyond_the_descriptor_limit_stays_reachable_and_is_then_forgotten() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (mut path, mut parent, mut known) = (client.share.clone(), ROOT, Vec::new());
    for depth in 0..200 {
        fs::write(path.join("file"), vec![0; depth]).unwrap();
        path.push("d");
        fs::create_dir(&path).unwrap();
        let file = client.lookup(parent, "file").unwrap();
        parent = client.lookup(parent, "d").unwrap();
        known.push((file, parent));
    }
    client.rename((ROOT, "d"), (ROOT, "moved"), 0).unwrap();
    for depth in [0, 199, 1, 100] {
        assert_eq!(client.getattr(known[depth].0).unwrap().size, depth as u64);
    }
    assert_eq!(client.lookup(known[50].1, "file"), Ok(known[51].0));
    for (file, directory) in known {
        client.forget(directory, 1);
        client.forget(file, 2);
    }
    assert_eq!(client.nodes(), 0);
}

#[test]
fn an_open_file_outlives_its_name_and_hard_links_share_a_node() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (node, fh) = client.create(ROOT, "old", 0o644).unwrap();
    client.write(fh, 0, 0, b"kept").unwrap();
    fs::hard_link(client.share.join("old"), client.share.join("link")).unwrap();
    assert_eq!(client.lookup(ROOT, "link"), Ok(node));
    for name in ["old", "link", "a", "b", "c", "d"] {
        let (_, other) = client.create(ROOT, "new", 0o644).unwrap();
        client.release(other);
        client.rename((ROOT, "new"), (ROOT, name), 0).unwrap();
    }
    assert_eq!(client.getattr(node).unwrap().nlink, 0);
    assert_eq!(client.read(fh, 0).unwrap(), b"kept");
}

#[test]
fn an_open_sees_the_host_s_changes_and_is_sent_back_at_most_once() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let path = client.share.join("file");
    fs::write(&path, "one").unwrap();
    let node = client.lookup(ROOT, "file").unwrap();
    client.open(node, 0).unwrap();

    fs::write(&path, "three").unwrap();
    assert_eq!(client.open(node, 0).unwrap_err(), libc::ESTALE);
    assert_eq!(client.lookup(ROOT, "file"), Ok(node));
    fs::write(&path, "changed again").unwrap();
    assert_eq!(
        client.open(node, 0).unwrap().open_flags & OpenOptions::KEEP_CACHE.bits(),
        0
    );

    client.lookup(ROOT, "file").unwrap();
    fs::write(client.share.join("next"), "replaced").unwrap();
    fs::rename(client.share.join("next"), &path).unwrap();
    assert_eq!(client.open(node, 0).unwrap_err(), libc::ESTALE);
    let node = client.lookup(ROOT, "file").unwrap();
    let fh = client.open(node, 0).unwrap().fh;
    assert_eq!(client.read(fh, 0).unwrap(), b"replaced");
}

#[test]
fn a_second_try_that_finds_no_file_leaves_the_next_open_checked() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    for name in ["one", "two"] {
        fs::write(client.share.join(name), "").unwrap();
        let node = client.lookup(ROOT, name).unwrap();
        fs::remove_file(client.share.join(name)).unwrap();
        assert_eq!(client.open(node, 0).unwrap_err(), libc::ESTALE);
        assert_eq!(client.lookup(ROOT, name), Err(libc::ENOENT));
    }
}

#[test]
fn only_a_settled_and_unchanged_file_keeps_its_pages() {
    let now = std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap()
        .as_secs();
    let mut freshness = freshness::Freshness::default();
    let kept =
        [(5, 1), (5, 1), (5, 2), (5, 2), (now + 60, 2), (now + 60, 2)].map(|(ctime, size)| {
            freshness.open(&Attr {
                ctime,
                size,
                ..Default::default()
            })
        });
    assert_eq!(kept, [false, true, false, true, false, false]);
}

#[test]
fn an_unprivileged_write_takes_set_user_id_off() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (node, fh) = client.create(ROOT, "file", 0o6755).unwrap();
    assert_eq!(client.getattr(node).unwrap().mode & 0o7777, 0o6755);
    client.write(fh, 0, WRITE_KILL_PRIV, b"x").unwrap();
    assert_eq!(client.getattr(node).unwrap().mode & 0o7777, 0o755);
}

#[test]
fn nodes_and_open_files_survive_a_save_and_restore() {
    let dir = scratch();
    let mut old = Client::new(&dir);
    fs::create_dir(old.share.join("d")).unwrap();
    let directory = old.lookup(ROOT, "d").unwrap();
    let (node, fh) = old.create(directory, "file", 0o644).unwrap();
    old.write(fh, 0, 0, b"before").unwrap();

    let mut new = Client::unmounted(dir.path(), File::open("/proc/self/fd").unwrap());
    new.driver.resume(&old.driver);
    new.write(fh, 6, 0, b" after").unwrap();
    assert_eq!(new.read(fh, 0).unwrap(), b"before after");
    assert_eq!(new.lookup(directory, "file"), Ok(node));

    fs::remove_file(old.share.join("d/file")).unwrap();
    let restored = new
        .driver
        .transport
        .restore(&old.driver.transport.save().unwrap());
    assert!(matches!(restored, Err(StateError::Unavailable(_))));
}

/// A lease keeps the server's open waiting until the test lets it go.
#[test]
fn a_reply_that_was_under_way_when_tracking_began_is_noted() {
    use std::os::fd::AsRawFd;

    let dir = scratch();
    let mut client = Client::new(&dir);
    fs::write(client.share.join("file"), "").unwrap();
    let node = client.lookup(ROOT, "file").unwrap();
    let leased = File::open(client.share.join("file")).unwrap();
    // SAFETY: sets no handler. The signal tells a lease's holder of an open.
    unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) };
    // SAFETY: the lease commands take a number.
    let lease = |command, kind: i32| unsafe { libc::fcntl(leased.as_raw_fd(), command, kind) };
    assert_eq!(lease(libc::F_SETLEASE, libc::F_WRLCK), 0);

    let (transport, memory) = (
        client.driver.transport.clone(),
        client.driver.memory.clone(),
    );
    let open = Client::request(Opcode::Open as u32, node, &[OpenIn::default().as_slice()]);
    let (request, reply) = (100 * 4096, 200 * 4096);
    vm_memory::Bytes::write_slice(&*memory, &open, vm_memory::GuestAddress(request)).unwrap();
    let chain = [
        (request, open.len() as u32, 0),
        (reply, 4096, crate::virtio::driver::WRITE),
    ];
    client.driver.offer_raw(REQUESTS, &chain);
    thread::scope(|scope| {
        scope.spawn(|| {
            while lease(libc::F_GETLEASE, 0) == libc::F_WRLCK {
                thread::yield_now();
            }
            transport.track(true);
            assert_eq!(lease(libc::F_SETLEASE, libc::F_UNLCK), 0);
        });
        while client.driver.take(REQUESTS).is_none() {
            client.driver.settle().unwrap();
        }
    });
    let mut written = crate::pages::PageSet::new(memory::pages(&memory));
    transport.collect_writes(&mut written);
    assert!(written.contains(200) && !written.contains(100));
}

#[test]
fn a_temporary_file_has_no_name_until_it_is_linked() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let create = CreateIn {
        flags: libc::O_RDWR as u32,
        mode: 0o666,
        umask: 0o027,
        ..Default::default()
    };
    let reply = (client.named(Opcode::TmpFile, ROOT, create.as_slice(), "/")).unwrap();
    let node = parse::<EntryOut>(&reply).nodeid;
    let fh = parse::<OpenOut>(&reply[size_of::<EntryOut>()..]).fh;
    client.write(fh, 0, 0, b"data").unwrap();
    assert_eq!(fs::read_dir(&client.share).unwrap().count(), 0);

    (client.named(Opcode::Link, ROOT, &node.to_le_bytes(), "kept")).unwrap();
    let kept = client.share.join("kept");
    assert_eq!(fs::read(&kept).unwrap(), b"data");
    assert_eq!(kept.metadata().unwrap().mode(), 0o100_640);
    assert_eq!(client.lookup(ROOT, "kept"), Ok(node));
    client.driver.transport.save().unwrap();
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
