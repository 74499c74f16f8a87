//! The parsers of dumps, which show what an engine, or a guest's own packets, have put in a namespace.

use runxc_fuzz::{self as fuzz, Input};

use crate::link::Link;
use crate::{Request, address, link, neighbour, route};

fn body(rng: &mut Input, fixed_len: usize) -> Vec<u8> {
    let mut fixed = vec![0; fixed_len];
    fixed.fill_with(|| fuzz::pick(rng, &[0, 0, 0, 1, 2, 5, 10, 0x80]));
    let mut request = Request::new(0, 0, &fixed);
    for _ in 0..rng.u8(..6) {
        let mut value = vec![0; fuzz::pick(rng, &[0, 4, 4, 6, 16, 18, 24])];
        value.fill_with(|| fuzz::number(rng) as u8);
        request = request.bytes(rng.u16(..20), &value);
    }
    let mut body = request.body().to_vec();
    if rng.bool() {
        fuzz::mutate(rng, &mut body);
    }
    body
}

/// Whatever is read can be written to another namespace.
#[test]
fn fuzz_netlink() {
    let links = [Link {
        index: 5,
        name: "eth0".into(),
        mac: None,
        mtu: 1500,
        up: true,
        is_loopback: false,
        is_port: false,
    }];
    fuzz::run(20_000, |rng| {
        if let Some(link) = link::parse(&body(rng, 16)) {
            assert!(!link.name.contains('\0'));
        }
        if let Some((index, found)) = address::parse(&body(rng, 8)) {
            let (_, again) = address::parse(address::add(index, &found).body()).unwrap();
            assert_eq!(
                (again.local, again.prefix_len),
                (found.local, found.prefix_len)
            );
        }
        if let Some(found) = route::parse(&body(rng, 12), &links) {
            assert!(route::append(&found, &links).is_ok());
        }
        if let Some(found) = neighbour::parse(&body(rng, 12), &links) {
            assert_eq!(found.interface, "eth0");
        }
    });
}
