use std::io::{Read, Write};

use super::*;
use crate::dax::Extent;
use crate::layout::DAX_WINDOW_SIZE;

impl Guest {
    fn map(&mut self, text: &str, size: u64) -> (u64, Reply<Extent>) {
        let mut file = File::create(self.path(text)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.set_len(size).unwrap();
        let node = self.lookup(ROOT, text).node;
        let reply = self.call(request(op::MAP, node), &[]);
        let extent = reply.map(|reply| Extent {
            offset: reply.value,
            len: reply.extra,
        });
        (node, extent)
    }

    /// The first byte, or the error that KVM would get.
    fn read_window(&self, extent: Extent) -> Reply<u8> {
        let window = self.coherence().watches.dax.clone().unwrap();
        let ((mut reader, writer), mut byte) = (io::pipe().unwrap(), [0]);
        let pipe = std::os::fd::AsRawFd::as_raw_fd(&writer);
        // SAFETY: the kernel checks the address.
        if unsafe { libc::write(pipe, window.address_of(extent), 1) } < 0 {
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
