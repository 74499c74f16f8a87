use std::sync::Barrier;
use std::thread;

use libc::{EAGAIN, EINVAL, F_RDLCK, F_UNLCK, F_WRLCK};

use super::*;
use crate::virtio::fs::locks;

impl Guest {
    pub(super) fn port(&self) -> LockPort {
        (self.client.driver.transport).with(|fs: &mut Fs| fs.lock_port())
    }

    /// Returns its node and a handle.
    fn open_file(&mut self) -> (u64, u64) {
        fs::write(self.path("file"), "old").unwrap();
        let node = self.lookup(ROOT, "file").node;
        let open = Request {
            mode: libc::O_RDWR as u32,
            ..request(op::OPEN, node)
        };
        (node, self.call(open, &[]).unwrap().value)
    }

    /// Of the first ten bytes, or `flock` if there is no owner.
    fn lock_by_port(&self, handle: u64, owner: Option<u64>, kind: i32) -> Option<i32> {
        let (has_owner, owner) = (owner.is_some().into(), owner.unwrap_or(0));
        let lock = [handle, kind as u64, 0, 9, has_owner, owner];
        self.client.driver.poke(PAGE + page::LOCK, lock);
        self.port().read().map(|error| error as i32)
    }

    fn lock_by_request(&mut self, handle: u64, owner: u64, kind: i32) -> Reply<()> {
        let lock = Request {
            other: handle,
            mode: kind as u32,
            size: 9,
            ..request(op::LOCK, ROOT)
        };
        self.call(lock, &owner.to_le_bytes()).map(drop)
    }
}

#[test]
fn a_record_lock_is_declined_until_its_owner_has_a_descriptor() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (_, handle) = guest.open_file();
    assert_eq!(guest.lock_by_port(handle, Some(1), F_WRLCK), None);
    for owner in [1, 2] {
        guest.lock_by_request(handle, owner, F_RDLCK).unwrap();
    }
    assert_eq!(guest.lock_by_port(handle, Some(1), F_WRLCK), Some(EAGAIN));
    assert_eq!(guest.lock_by_port(handle, Some(2), F_UNLCK), Some(0));
    assert_eq!(guest.lock_by_port(handle, Some(1), F_WRLCK), Some(0));
    assert_eq!(guest.lock_by_request(handle, 2, F_RDLCK), Err(EAGAIN));
    assert_eq!(guest.lock_by_port(handle, Some(1), 77), Some(EINVAL));
    assert_eq!(guest.lock_by_port(handle + 1, Some(1), F_UNLCK), None);
}

#[test]
fn a_lock_follows_the_writes_of_either_side() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (node, handle) = guest.open_file();
    let before = guest.changed(node);
    let mut host = File::create(guest.path("file")).unwrap();
    io::Write::write_all(&mut host, b"the host's").unwrap();
    assert_eq!(guest.lock_by_port(handle, None, F_WRLCK), Some(0));
    assert!(guest.client.driver.peek::<u64>(PAGE + page::slot(node)) > before);

    guest.queue_write(node, 0, b"the guest's");
    assert_eq!(guest.lock_by_port(handle, None, F_UNLCK), None);
    assert!(host.try_lock().is_err());
    guest.wait();
    assert_eq!(guest.lock_by_port(handle, None, F_UNLCK), Some(0));
    host.try_lock().unwrap();
}

#[test]
fn a_lock_outlasts_another_threads_unlock_of_the_same_file() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (_, handle) = guest.open_file();
    let (session, start) = (&guest.port().0.requests.session, Barrier::new(2));
    let set = |owner, kind| {
        let range = locks::Range {
            start: 0,
            end: 9,
            kind,
        };
        session.set_lock(locks::Request {
            handle,
            owner: Some(owner),
            range,
        })
    };
    for _ in 0..200 {
        thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                (0..20).for_each(|_| set(1, F_UNLCK).unwrap());
            });
            start.wait();
            set(2, F_WRLCK).unwrap();
        });
        assert_eq!(session.save(&[]).unwrap().locks.len(), 1);
        set(2, F_UNLCK).unwrap();
        // Only a file without owners is forgotten.
        session.let_go_of_locks();
    }
}
