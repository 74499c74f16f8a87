use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt, chroot};

use runxc_fuzz::{self as fuzz, Input, number, pick};

use super::*;

pub const NAMES: [&str; 10] = [
    "a",
    "a",
    "b",
    "b",
    "c",
    "d",
    "..",
    "../outside",
    "../outside/secret",
    "user.x",
];

/// A request that is well formed but for what its numbers and names refer to.
fn request(rng: &mut Input, nodes: &[u64], handles: &[u64]) -> Vec<u8> {
    use Opcode::*;
    let [node, other] = [(); 2].map(|()| if rng.bool() { ROOT } else { pick(rng, nodes) });
    let [fh, fh_out] = [(); 2].map(|()| pick(rng, handles));
    let [name, second] = [(); 2].map(|()| [pick(rng, &NAMES).as_bytes(), &[0]].concat());
    let (offset, size, flags) = (
        number(rng),
        rng.u32(..5000),
        rng.u32(..3) | (rng.u32(..) & rng.u32(..) & !3),
    );
    let mode = pick(
        rng,
        &[libc::S_IFREG, libc::S_IFIFO, libc::S_IFSOCK, libc::S_IFCHR],
    ) | rng.u32(..0o10000)
        | 0o700;
    let opcode = pick(
        rng,
        &[
            Lookup,
            Lookup,
            Lookup,
            Forget,
            Getattr,
            Setattr,
            Readlink,
            Symlink,
            Mknod,
            Mkdir,
            Mkdir,
            Unlink,
            Rmdir,
            Rename2,
            Rename2,
            Link,
            Open,
            Open,
            Read,
            Write,
            Statfs,
            Release,
            Fsync,
            Setxattr,
            Getxattr,
            Listxattr,
            Removexattr,
            Flush,
            Opendir,
            Readdir,
            Readdirplus,
            Releasedir,
            Create,
            Create,
            BatchForget,
            Fallocate,
            Lseek,
            CopyFileRange,
            TmpFile,
            Ioctl,
            Setlk,
            Setlk,
            Getlk,
        ],
    );
    let words = |words: &[u64]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<u8>>()
    };
    let body = match opcode {
        Lookup | Unlink | Rmdir | Removexattr => name,
        Symlink => [name, second].concat(),
        Forget => words(&[number(rng)]),
        BatchForget => words(&[2, node, 1, other, number(rng)]),
        Setattr => SetattrIn {
            valid: rng.u32(..0x1000),
            fh,
            size: offset,
            mode,
            mtime: number(rng),
            ..Default::default()
        }
        .as_slice()
        .into(),
        Mknod => [
            MknodIn {
                mode,
                ..Default::default()
            }
            .as_slice(),
            &name,
        ]
        .concat(),
        Mkdir => [MkdirIn { mode, umask: 0 }.as_slice(), &name].concat(),
        Create => [
            CreateIn {
                flags,
                mode,
                ..Default::default()
            }
            .as_slice(),
            &name,
        ]
        .concat(),
        Rename2 => [words(&[other, rng.u64(..5)]), name, second].concat(),
        Link => [words(&[other]), name].concat(),
        Open | Opendir => OpenIn {
            flags,
            open_flags: rng.u32(..2),
        }
        .as_slice()
        .into(),
        Read | Readdir | Readdirplus => ReadIn {
            fh,
            offset: offset * rng.u64(..2),
            size,
            ..Default::default()
        }
        .as_slice()
        .into(),
        Write => [
            WriteIn {
                fh,
                offset,
                size,
                write_flags: rng.u32(..8),
                flags,
                ..Default::default()
            }
            .as_slice(),
            &vec![1; size as usize],
        ]
        .concat(),
        Setxattr => [words(&[second.len() as u64, 0]), name, second].concat(),
        Getxattr | Listxattr => [words(&[size.into()]), name].concat(),
        Setlk | Getlk => words(&[
            fh,
            rng.u64(..3),
            offset,
            number(rng),
            rng.u64(..3),
            rng.u64(..2),
        ]),
        Fallocate => words(&[fh, offset, size.into(), rng.u64(..4)]),
        CopyFileRange => words(&[fh, offset, other, fh_out, number(rng), size.into(), 0]),
        _ => words(&[fh, offset, rng.u64(..5), 0]),
    };
    let mut request = match (opcode, rng.u8(..4)) {
        (Open, 0) => Client::request(OPEN_AGAIN, node, &[&words(&[fh])]),
        (Open, 1) => Client::request(OPEN_TO_KEEP, node, &[&words(&[offset])]),
        _ => Client::request(opcode as u32, node, &[&body]),
    };
    // These two would take as much of the test machine's storage as they were told to.
    if rng.u8(..4) == 0 && !matches!(opcode, Fallocate | CopyFileRange) {
        fuzz::mutate(rng, &mut request);
        request.resize(request.len().max(8), 0);
        if [Fallocate, CopyFileRange, Syncfs]
            .iter()
            .any(|&opcode| parse::<u32>(&request[4..]) == opcode as u32)
            || crate::virtio::fs::xlibos::wire::op::ALL.contains(&parse(&request[4..]))
        {
            request[4..8].fill(0xff);
        }
    }
    request
}

fn assert_no_devices(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let kind = entry.file_type().unwrap();
        assert!(!kind.is_char_device() && !kind.is_block_device());
        if kind.is_dir() {
            assert_no_devices(&entry.path());
        }
    }
}

fn storm(rng: &mut Input, dir: &Path, proc_self_fd: File) {
    let mut client = Client::unmounted(dir, proc_self_fd);
    client.mount();
    let (mut nodes, mut handles) = (vec![ROOT], vec![0]);
    for _ in 0..400 {
        let request = request(
            rng,
            &nodes[nodes.len().saturating_sub(12)..],
            &handles[handles.len().saturating_sub(6)..],
        );
        let room = if rng.u8(..20) == 0 {
            rng.usize(16..200)
        } else {
            8192
        };
        let room = if rng.u16(..400) == 0 {
            rng.usize(..16)
        } else {
            room
        };
        let Ok(reply) = client.exchange(&request, &[room]) else {
            assert!(
                room < 16 || request.len() < size_of::<InHeader>(),
                "a request ended the VM"
            );
            client.mount();
            continue;
        };
        assert_ne!(reply.get(16..), Some(&b"secret"[..]));
        match reply.len() {
            32 => handles.push(parse(&reply[16..])),
            144 => nodes.push(parse(&reply[16..])),
            160 => {
                nodes.push(parse(&reply[16..]));
                handles.push(parse(&reply[144..]));
            }
            _ => {}
        }
    }
    restore_damaged(rng, &client);
}

pub fn restore_damaged(rng: &mut Input, client: &Client) {
    match client.driver.transport.save() {
        Ok(mut saved) => {
            fuzz::mutate(rng, &mut saved.payload);
            let _ = client.driver.transport.restore(&saved);
        }
        Err(error) => assert!(error.to_string().contains("deleted file"), "{error}"),
    }
}

/// Nothing outside the share changes, and no device node appears.
pub fn assert_confined(rng: &mut Input, storm: fn(&mut Input, &Path, File)) {
    let (dir, proc_self_fd) = (scratch(), File::open("/proc/self/fd").unwrap());
    let outside = || {
        ["", "outside", "outside/secret"].map(|name| {
            let file = dir.path().join(name).symlink_metadata().unwrap();
            (
                file.ino(),
                file.len(),
                file.nlink(),
                file.mode(),
                file.ctime(),
                file.ctime_nsec(),
            )
        })
    };
    let before = outside();
    let confined = || {
        // As root, keep a fault in the server away from the test machine's files.
        // SAFETY: gives this thread a root directory of its own.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_FS) }, 0);
        let root = chroot(dir.path()).and_then(|()| std::env::set_current_dir("/"));
        storm(
            rng,
            root.map_or(dir.path(), |()| Path::new("/")),
            proc_self_fd,
        );
    };
    thread::scope(|scope| scope.spawn(confined).join()).unwrap();
    assert_eq!(outside(), before);
    assert_no_devices(dir.path());
}

#[test]
fn fuzz_fuse_requests() {
    fuzz::run(40, |rng| assert_confined(rng, storm));
}

/// An honest guest, with almost no descriptors: a node that still has its name
/// always leads to its own file, and forgetting everything frees everything.
#[test]
fn fuzz_node_table() {
    fuzz::run(30, |rng| {
        let dir = scratch();
        let mut client = Client::new(&dir);
        let mut inodes = BTreeMap::from([(ROOT, client.getattr(ROOT).unwrap().ino)]);
        let mut names = BTreeMap::new();
        let place = |rng: &mut Input, names: &BTreeMap<_, u64>| {
            let parents: Vec<u64> = names.values().copied().chain([ROOT]).collect();
            (pick(rng, &parents), pick(rng, &["a", "b", "c"]))
        };
        for _ in 0..200 {
            let (from, to) = (place(rng, &names), place(rng, &names));
            let exchange = rng.bool();
            match rng.u8(..5) {
                0 | 1 => {
                    let mkdir = MkdirIn {
                        mode: 0o755,
                        umask: 0,
                    };
                    if let Ok(reply) = client.named(Opcode::Mkdir, to.0, mkdir.as_slice(), to.1) {
                        let entry: EntryOut = parse(&reply);
                        inodes.insert(entry.nodeid, entry.attr.ino);
                        names.insert(to, entry.nodeid);
                    }
                }
                2 if client.named(Opcode::Rmdir, to.0, &[], to.1).is_ok() => {
                    names.remove(&to);
                }
                3 if client
                    .rename(from, to, if exchange { libc::RENAME_EXCHANGE } else { 0 })
                    .is_ok() =>
                {
                    let moved = names.remove(&from).unwrap();
                    if let Some(other) = names.insert(to, moved).filter(|_| exchange) {
                        names.insert(from, other);
                    }
                }
                _ => assert_eq!(client.lookup(to.0, to.1).ok(), names.get(&to).copied()),
            }
            if let Some(node) = rng.choice(names.values()) {
                assert_eq!(client.getattr(*node).unwrap().ino, inodes[node]);
            }
        }
        inodes
            .into_keys()
            .for_each(|node| client.forget(node, u64::MAX));
        assert_eq!(client.nodes(), 0);
    });
}
