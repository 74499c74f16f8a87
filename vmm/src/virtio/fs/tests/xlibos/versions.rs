//! Snapshots hold kernels that speak each version of the protocol.

use super::*;
use crate::state::Saved;
use crate::virtio::Device;

const FIRST_REPLY_LEN: usize = 136;
const FIRST_ATTR_LEN: usize = 112;

fn greet(guest: &mut Guest, version: u32, reply_len: usize) -> u32 {
    let hello = Request {
        flags: version,
        ..hello()
    };
    let reply = guest.client.exchange(&encode(hello, &[]), &[reply_len]);
    parse(&reply.unwrap())
}

fn assert_answers_fit_version_1(guest: &mut Guest) {
    let (flags, lookup) = (ask::AHEAD, request(op::LOOKUP, ROOT));
    let names = [name("one"), name("three")].concat();
    let request = encode(Request { flags, ..lookup }, &names);
    let room = [FIRST_REPLY_LEN, 2 * FIRST_ATTR_LEN];
    let reply = guest.client.exchange(&request, &room).unwrap();
    let size = |attr: &[u8]| parse::<u64>(&attr[std::mem::offset_of!(wire::Attr, size)..]);
    let sizes = reply[FIRST_REPLY_LEN..].chunks(FIRST_ATTR_LEN).map(size);
    assert_eq!(Vec::from_iter(sizes), [1, 3]);
}

#[test]
fn a_guest_of_version_1_gets_its_shorter_answers_also_after_a_restore() {
    let dir = scratch();
    let mut guest = Guest::new(&dir);
    fs::write(guest.path("one"), "1").unwrap();
    fs::write(guest.path("three"), "333").unwrap();
    assert_eq!(greet(&mut guest, 1, FIRST_REPLY_LEN), 0);
    assert_answers_fit_version_1(&mut guest);

    let transport = &guest.client.driver.transport;
    let current = transport.with(|fs: &mut Fs| fs.save().unwrap());
    // It lacks only the first byte, which is the protocol's version.
    let earlier = Saved {
        version: 2,
        payload: current.payload[1..].to_vec(),
        ..current.clone()
    };
    for saved in [current, earlier] {
        assert_eq!(
            greet(&mut guest, wire::VERSION, size_of::<wire::Reply>()),
            0
        );
        let transport = &guest.client.driver.transport;
        transport.with(|fs: &mut Fs| fs.restore(&saved).unwrap());
        assert_answers_fit_version_1(&mut guest);
    }
}

#[test]
fn a_later_version_is_refused() {
    let dir = scratch();
    let error = greet(&mut Guest::new(&dir), wire::VERSION + 1, 512);
    assert_eq!(error, libc::EPROTO as u32);
}
