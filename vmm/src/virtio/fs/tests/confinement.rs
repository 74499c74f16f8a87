use std::os::unix::fs::symlink;

use super::*;

#[test]
fn no_name_leads_out_of_its_directory() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (file, _) = client.create(ROOT, "file", 0o644).unwrap();
    let absolute = dir.path().join("outside/new");
    for name in [
        "",
        ".",
        "..",
        "../outside/secret",
        "../outside/new",
        absolute.to_str().unwrap(),
    ] {
        let fifo = MknodIn {
            mode: libc::S_IFIFO,
            ..Default::default()
        };
        let outcomes = [
            client.named(Opcode::Lookup, ROOT, &[], name),
            client.named(Opcode::Unlink, ROOT, &[], name),
            client.named(Opcode::Rmdir, ROOT, &[], name),
            client.named(Opcode::Mkdir, ROOT, MkdirIn::default().as_slice(), name),
            client.named(Opcode::Mknod, ROOT, fifo.as_slice(), name),
            client.named(Opcode::Create, ROOT, CreateIn::default().as_slice(), name),
            client.named(Opcode::Link, ROOT, &file.to_le_bytes(), name),
            client.named(Opcode::Symlink, ROOT, &[], &format!("{name}\0target")),
            client.rename((ROOT, "file"), (ROOT, name), 0),
            client.rename((ROOT, name), (ROOT, "stolen"), 0),
        ];
        assert!(
            outcomes.iter().all(|outcome| *outcome == Err(libc::EINVAL)),
            "{name}: {outcomes:?}"
        );
    }
}

#[test]
fn the_host_follows_no_symbolic_link() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    symlink("../outside", client.share.join("directory")).unwrap();
    symlink("../outside/secret", client.share.join("file")).unwrap();
    let [to_dir, to_file] = ["directory", "file"].map(|name| client.lookup(ROOT, name).unwrap());
    assert_eq!(client.lookup(to_dir, "secret"), Err(libc::ENOTDIR));
    assert_eq!(client.open(to_file, libc::O_RDWR).unwrap_err(), libc::EBADF);
    assert_eq!(client.create(ROOT, "file", 0o644), Err(libc::ESTALE));

    let secret = dir.path().join("outside/secret");
    let before = secret.metadata().unwrap();
    for valid in [SetattrValid::MODE, SetattrValid::SIZE, SetattrValid::MTIME] {
        let change = SetattrIn {
            valid: valid.bits(),
            ..Default::default()
        };
        let _ = client.call(Opcode::Setattr, to_file, &[change.as_slice()]);
    }
    let after = secret.metadata().unwrap();
    assert_eq!(
        (after.len(), after.permissions()),
        (6, before.permissions())
    );
    assert_eq!(after.modified().unwrap(), before.modified().unwrap());
}

#[test]
fn device_nodes_cannot_be_made_nor_special_files_opened() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let mut mknod = |mode| {
        client.named(
            Opcode::Mknod,
            ROOT,
            MknodIn {
                mode,
                ..Default::default()
            }
            .as_slice(),
            "node",
        )
    };
    assert_eq!(
        [mknod(libc::S_IFCHR), mknod(libc::S_IFBLK)],
        [Err(libc::EPERM), Err(libc::EPERM)]
    );
    let fifo = parse::<EntryOut>(&mknod(libc::S_IFIFO | 0o666).unwrap()).nodeid;
    assert_eq!(client.open(fifo, libc::O_RDWR).unwrap_err(), libc::EBADF);
    assert_eq!(
        client.rename((ROOT, "node"), (ROOT, "new"), libc::RENAME_WHITEOUT),
        Err(libc::EINVAL)
    );
}

#[test]
fn nodes_and_handles_are_capped() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (file, _) = client.create(ROOT, "file", 0o644).unwrap();
    assert_eq!(
        (0..100).filter(|_| client.open(file, 0).is_ok()).count(),
        LIMITS.handles - 1
    );
    let mkdir = MkdirIn {
        mode: 0o755,
        umask: 0,
    };
    let made = (0..2000).filter(|name| {
        client
            .named(Opcode::Mkdir, ROOT, mkdir.as_slice(), &name.to_string())
            .is_ok()
    });
    assert_eq!(made.count(), LIMITS.nodes - 2);
    assert_eq!(client.lookup(ROOT, "1999"), Err(libc::ENFILE));
}

#[test]
fn requests_that_would_panic_virtiofsd_fail() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (_, fh) = client.create(ROOT, "file", 0o644).unwrap();
    assert_eq!(client.read(fh, 1 << 63), Err(libc::EINVAL));
    assert_eq!(client.write(fh, u64::MAX, 0, b"x"), Err(libc::EINVAL));
    assert_eq!(
        client.call(Opcode::Lookup, ROOT, &[b"no terminator"]),
        Err(libc::EINVAL)
    );
    let read = Client::request(
        Opcode::Read as u32,
        0,
        &[ReadIn {
            fh,
            ..Default::default()
        }
        .as_slice()],
    );
    let reason = client.exchange(&read, &[15]).unwrap_err();
    assert!(
        reason
            .to_string()
            .ends_with("virtio-fs a buffer too small for a header"),
        "{reason}"
    );
}

#[test]
fn a_device_node_cannot_be_linked() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    // Any user may make this one, which overlays use as a whiteout.
    let (kind, mode) = (rustix::fs::FileType::CharacterDevice, 0o666.into());
    rustix::fs::mknodat(rustix::fs::CWD, client.share.join("node"), kind, mode, 0).unwrap();
    let node = client.lookup(ROOT, "node").unwrap();
    let linked = client.named(Opcode::Link, ROOT, &node.to_le_bytes(), "link");
    assert_eq!(linked, Err(libc::EPERM));
}
