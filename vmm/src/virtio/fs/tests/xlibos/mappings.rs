use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use super::*;
use crate::dax::Extent;
use crate::layout::{ABOVE_HOLE, DAX_WINDOW, DAX_WINDOW_SIZE};

const READING: u32 = ask::FOR_READING;
const WRITING: u32 = ask::FOR_READING | ask::FOR_WRITING;
/// A quarter of the memory that the window was told of.
const SHARED_BYTES: u64 = 16 << 20;

impl Guest {
    fn map(&mut self, text: &str, size: u64) -> (u64, Reply<Extent>) {
        self.map_for(0, text, size)
    }

    fn map_for(&mut self, flags: u32, text: &str, size: u64) -> (u64, Reply<Extent>) {
        let mut file = File::create(self.path(text)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.set_len(size).unwrap();
        let node = self.lookup(ROOT, text).node;
        (node, self.map_again(node, flags))
    }

    fn map_again(&mut self, node: u64, flags: u32) -> Reply<Extent> {
        let map = request(op::MAP, node);
        self.call(Request { flags, ..map }, &[])
            .map(|reply| Extent {
                offset: reply.value,
                len: reply.extra,
            })
    }

    fn resize(&self, text: &str, size: u64) {
        let file = File::options().write(true).open(self.path(text));
        file.unwrap().set_len(size).unwrap();
    }

    /// Stores to the first byte, unless KVM would get an error.
    fn write_window(&self, extent: Extent, byte: u8) -> bool {
        let window = self.coherence().watches.dax.clone().unwrap();
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(&[byte]).unwrap();
        // SAFETY: the kernel checks the address.
        unsafe { libc::read(reader.as_raw_fd(), window.address_of(extent), 1) == 1 }
    }

    /// The first byte, or the error that KVM would get.
    fn read_window(&self, extent: Extent) -> Reply<u8> {
        let window = self.coherence().watches.dax.clone().unwrap();
        let ((mut reader, writer), mut byte) = (io::pipe().unwrap(), [0]);
        // SAFETY: the kernel checks the address.
        if unsafe { libc::write(writer.as_raw_fd(), window.address_of(extent), 1) } < 0 {
            return Err(io::Error::last_os_error().raw_os_error().unwrap());
        }
        reader.read_exact(&mut byte).unwrap();
        Ok(byte[0])
    }
}

#[test]
fn a_place_is_the_guests_until_it_gives_it_up() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (first, extent) = guest.map("x", 4097);
    let extent = extent.unwrap();
    assert_eq!((extent.len, guest.read_window(extent)), (8192, Ok(b'x')));
    assert!(guest.call(request(op::MAP, first), &[]).is_err());
    assert!(guest.call(request(op::MAP, ROOT), &[]).is_err());
    assert_eq!(guest.map("large", DAX_WINDOW_SIZE).1, Err(libc::ENOSPC));

    let saved = guest.client.driver.transport.save().unwrap();
    guest.client.driver.transport.restore(&saved).unwrap();
    assert_eq!(guest.read_window(extent), Err(libc::EFAULT));
    assert_eq!(guest.map("y", 1).1.unwrap().offset, 8192);
    guest.queue(request(op::UNMAP, first), &[]);
    assert_eq!(guest.map("z", 8192).1, Ok(extent));
    assert_eq!(guest.read_window(extent), Ok(b'z'));
}

#[test]
fn a_file_that_the_host_changes_is_taken_away() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let [changed, kept] = ["x", "y"].map(|text| guest.map(text, 8192).1.unwrap());
    fs::write(guest.path("x"), "short").unwrap();
    guest.wait();
    let found = [changed, kept].map(|extent| guest.read_window(extent));
    assert_eq!(found, [Err(libc::EFAULT), Ok(b'y')]);
}

#[test]
fn only_a_file_that_is_shared_for_writing_can_be_stored_to() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for (flags, text, after) in [(0, "x", "x"), (READING, "y", "y"), (WRITING, "z", "!")] {
        let extent = guest.map_for(flags, text, 1).1.unwrap();
        assert_eq!(guest.write_window(extent, b'!'), flags == WRITING);
        assert_eq!(fs::read_to_string(guest.path(text)).unwrap(), after);
    }
}

#[test]
fn a_shared_file_keeps_its_place_until_it_shrinks_or_outgrows_it() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    for last_size in [4096, 1 << 20] {
        let (node, extent) = guest.map_for(WRITING, "x", 1);
        let extent = extent.unwrap();
        guest.resize("x", 4097);
        let len = 8192;
        assert_eq!(guest.map_again(node, WRITING), Ok(Extent { len, ..extent }));
        assert_eq!(guest.map_again(node, READING), Err(libc::EEXIST));
        assert_eq!(guest.read_window(extent), Ok(b'x'));

        guest.resize("x", last_size);
        // The first reply finds the event, and the size is looked at before the second.
        guest.wait();
        guest.wait();
        assert_eq!(guest.read_window(extent).is_ok(), last_size > len);
        assert_eq!(guest.map_again(node, WRITING), Err(libc::EEXIST));
        guest.queue(request(op::UNMAP, node), &[]);
        assert_eq!(guest.map_again(node, WRITING).unwrap().len, last_size);
        guest.queue(request(op::UNMAP, node), &[]);
    }
}

#[test]
fn shared_files_are_bounded_and_those_only_read_leave_half() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let mut fits = |flags, text, size| guest.map_for(flags, text, size).1.is_ok();
    assert!(!fits(READING, "a", SHARED_BYTES / 2 + 1));
    assert!(fits(READING, "b", SHARED_BYTES / 2));
    assert!(!fits(WRITING, "c", SHARED_BYTES / 2 + 1));
    assert!(fits(WRITING, "d", SHARED_BYTES / 2 - 4096));
    assert!(fits(0, "program", SHARED_BYTES));
    let (node, _) = guest.map_for(WRITING, "last", 4096);
    guest.resize("last", 8192);
    assert_eq!(guest.map_again(node, WRITING), Err(libc::EEXIST));
    guest.queue(request(op::UNMAP, node), &[]);
    assert_eq!(guest.map_again(node, WRITING), Err(libc::ENOSPC));
}

#[test]
fn a_file_that_a_copy_would_not_do_for_goes_above_ram() {
    const HIGH_BYTES: u64 = 4 << 30;
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let [reading, writing, program] = [READING, WRITING, 0].map(|flags| flags | ask::ANY_SIZE);
    assert_eq!(guest.map_for(writing, "small", 1).1.unwrap().offset, 0);
    for (flags, size) in [(program, HIGH_BYTES / 2), (writing, HIGH_BYTES + 1)] {
        assert_eq!(guest.map_for(flags, "no", size).1, Err(libc::ENOSPC));
    }
    let (node, first) = guest.map_for(reading, "x", HIGH_BYTES / 4 + 1);
    let first = first.unwrap();
    assert_eq!(DAX_WINDOW + first.offset, ABOVE_HOLE);
    assert!(!guest.write_window(first, b'!'));
    guest.resize("x", HIGH_BYTES / 2);
    assert_eq!(guest.map_again(node, reading).unwrap().offset, first.offset);
    let second = guest.map_for(writing, "y", HIGH_BYTES / 2).1.unwrap();
    assert_eq!(
        [first, second].map(|it| guest.read_window(it)),
        [Ok(b'x'), Ok(b'y')]
    );
    assert_eq!(
        guest.map_for(writing, "z", SHARED_BYTES).1,
        Err(libc::ENOSPC)
    );
    assert!(guest.map_for(WRITING, "low", SHARED_BYTES / 2).1.is_ok());

    let saved = guest.client.driver.transport.save().unwrap();
    guest.client.driver.transport.restore(&saved).unwrap();
    assert_eq!(guest.read_window(second), Err(libc::EFAULT));
}

#[test]
fn the_guests_own_stores_and_unmapping_cost_it_no_lease() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    let (node, _) = guest.map_for(WRITING, "x", 1);
    let file = File::open(guest.path("x")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let before = guest.changed(node);
    // After a change of another's, the guest's own count for a second.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    guest.queue(request(op::TOUCH, node), &[]);
    guest.queue(request(op::UNMAP, node), &[]);
    assert_eq!(guest.changed(node), before);
    assert!(guest.getattr(node).unwrap().seconds[1] > 0);
}
