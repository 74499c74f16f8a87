use std::os::fd::AsRawFd;

use libc::{EAGAIN, F_RDLCK, F_UNLCK, F_WRLCK};
use runxc_fuzz as fuzz;

use super::*;
use crate::virtio::fs::locks::MAX_RANGES;

impl Client {
    /// `flock` if there is no owner.
    fn lock(
        &mut self,
        opcode: Opcode,
        fh: u64,
        owner: Option<u64>,
        kind: i32,
        start: u64,
        end: u64,
    ) -> Reply {
        let request = LkIn {
            fh,
            owner: owner.unwrap_or(0),
            lk: FileLock {
                start,
                end,
                type_: kind as u32,
                pid: 7,
            },
            lk_flags: owner.map_or(LK_FLOCK, |_| 0),
            padding: 0,
        };
        self.call(opcode, 0, &[request.as_slice()])
    }

    fn set(&mut self, fh: u64, owner: Option<u64>, kind: i32, start: u64, end: u64) -> Reply<()> {
        self.lock(Opcode::Setlkw, fh, owner, kind, start, end)
            .map(drop)
    }
}

#[test]
fn locks_bind_another_vm_until_their_file_is_closed() {
    let dir = scratch();
    let (mut one, mut two) = (Client::new(&dir), Client::new(&dir));
    let (_, first) = one.create(ROOT, "file", 0o644).unwrap();
    let node = two.lookup(ROOT, "file").unwrap();
    let second = two.open(node, libc::O_RDWR).unwrap().fh;
    for owner in [None, Some(1)] {
        one.set(first, owner, F_WRLCK, 5, 9).unwrap();
        assert_eq!(two.set(second, owner, F_RDLCK, 9, 20), Err(EAGAIN));
    }
    assert!(
        File::open(one.share.join("file"))
            .unwrap()
            .try_lock_shared()
            .is_err()
    );
    let found: FileLock = parse(
        &two.lock(Opcode::Getlk, second, Some(1), F_RDLCK, 0, 99)
            .unwrap(),
    );
    assert_eq!(
        (found.type_ as i32, found.start, found.end, found.pid),
        (F_WRLCK, 5, 9, 0)
    );
    one.release(first);
    for owner in [None, Some(1)] {
        two.set(second, owner, F_WRLCK, 0, i64::MAX as u64).unwrap();
    }
}

#[test]
fn an_owner_keeps_its_read_locks_when_it_opens_the_file_again_to_write() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (node, writable) = client.create(ROOT, "file", 0o644).unwrap();
    let readable = client.open(node, libc::O_RDONLY).unwrap().fh;
    client.set(readable, Some(1), F_RDLCK, 0, 9).unwrap();
    assert_eq!(
        client.set(readable, Some(1), F_WRLCK, 0, 0),
        Err(libc::EBADF)
    );
    client.set(writable, Some(1), F_WRLCK, 0, 0).unwrap();
    assert_eq!(client.set(writable, Some(2), F_WRLCK, 9, 9), Err(EAGAIN));
}

#[test]
fn locks_are_capped_and_survive_a_save_and_restore() {
    let dir = scratch();
    let mut client = Client::new(&dir);
    let (_, fh) = client.create(ROOT, "file", 0o644).unwrap();
    client.set(fh, Some(1), F_WRLCK, 0, 0).unwrap();
    client
        .driver
        .transport
        .restore(&client.driver.transport.save().unwrap())
        .unwrap();
    assert_eq!(client.set(fh, Some(2), F_RDLCK, 0, 0), Err(EAGAIN));

    let refusal =
        (1..).find_map(|n| Some((n, client.set(fh, Some(1), F_WRLCK, 2 * n, 2 * n).err()?)));
    assert_eq!(refusal, Some((MAX_RANGES as u64, libc::ENOLCK)));
    client.set(fh, Some(1), F_UNLCK, 0, 0).unwrap();
    client.set(fh, Some(2), F_RDLCK, 0, 0).unwrap();
}

/// The count that the cap rests on is the host kernel's own.
#[test]
fn fuzz_lock_ranges() {
    fuzz::run(30, |rng| {
        let dir = scratch();
        let mut client = Client::new(&dir);
        let (_, fh) = client.create(ROOT, "file", 0o644).unwrap();
        let file = File::open(client.share.join("file")).unwrap();
        let in_the_way = |at: u64| {
            let mut lock = libc::flock {
                l_type: F_WRLCK as i16,
                l_whence: 0,
                l_start: at as i64,
                l_len: 1,
                l_pid: 0,
            };
            // SAFETY: the command takes a pointer to one flock.
            let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
            assert_eq!(status, 0);
            let (start, kind) = (lock.l_start as u64, i32::from(lock.l_type));
            (kind != F_UNLCK).then(|| (start, start + lock.l_len as u64 - 1, kind))
        };
        for _ in 0..100 {
            let (start, kind) = (rng.u64(..30), fuzz::pick(rng, &[F_RDLCK, F_WRLCK, F_UNLCK]));
            client
                .set(fh, Some(1), kind, start, start + rng.u64(..8))
                .unwrap();
            let saved = client
                .driver
                .transport
                .with(|fs: &mut Fs| fs.service.requests.session.save(&[]).unwrap().locks);
            let mut ours: Vec<_> = saved
                .iter()
                .map(|lock| (lock.range.start, lock.range.end, lock.range.kind))
                .collect();
            let mut kernel_s: Vec<_> = (0..40).filter_map(in_the_way).collect();
            ours.sort();
            kernel_s.dedup();
            assert_eq!(ours, kernel_s);
        }
    });
}

#[test]
fn locks_pass_to_a_successor_and_are_not_shared_with_it() {
    for owner in [None, Some(1)] {
        let dir = scratch();
        let mut old = Client::new(&dir);
        let (_, fh) = old.create(ROOT, "file", 0o644).unwrap();
        old.set(fh, owner, F_WRLCK, 0, 0).unwrap();
        let successor = |old: &Client| {
            let mut new = Client::unmounted(dir.path(), File::open("/proc/self/fd").unwrap());
            new.driver.transport.pause().unwrap();
            new.driver.resume(&old.driver);
            new
        };
        let refusal = successor(&old).driver.transport.take_up().unwrap_err();
        assert!(
            refusal.to_string().contains("lock on \"file\""),
            "{refusal}"
        );

        let new = successor(&old);
        old.driver.transport.let_go();
        new.driver.transport.take_up().unwrap();
        old.driver.transport.resume();
        assert!(old.driver.settle().is_err());
    }
}

#[test]
fn owners_are_capped_and_those_without_a_lock_do_not_count() {
    let dir = scratch();
    let limits = Limits {
        descriptors: 4000,
        ..LIMITS
    };
    let mut client = Client::with_limits(dir.path(), File::open("/proc/self/fd").unwrap(), limits);
    client.mount();
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let (_, fh) = client.create(ROOT, "file", 0o644).unwrap();
    for owner in 5000..7000 {
        for kind in [F_RDLCK, F_UNLCK] {
            client.set(fh, Some(owner), kind, 0, 0).unwrap();
        }
    }
    let refusal = (0..2000).find_map(|n| Some((n, client.set(fh, Some(n), F_RDLCK, 0, 0).err()?)));
    assert_eq!(refusal, Some((1024, libc::ENOLCK)));
}
