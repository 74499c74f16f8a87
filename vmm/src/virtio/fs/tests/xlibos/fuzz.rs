use runxc_fuzz::{self as fuzz, Input, number, pick};

use super::super::fuzz::{NAMES, assert_confined, restore_damaged};
use super::*;

fn some_request(rng: &mut Input, nodes: &[u64]) -> (Request, Vec<u8>) {
    let often = [op::LOOKUP, op::MAKE, op::MAKE, op::HOLD, op::WRITE];
    let op = match rng.bool() {
        true => pick(rng, &often),
        false => rng.u32(op::NOTHING..op::ALL.end() + 1),
    };
    let mut node = || match rng.u8(..6) {
        0 | 1 => ROOT,
        2 => OWN + rng.u64(..8),
        _ => pick(rng, nodes),
    };
    let (node, other, moved) = (node(), node(), node());
    let kinds = [
        libc::S_IFREG,
        libc::S_IFDIR,
        libc::S_IFLNK,
        libc::S_IFIFO,
        libc::S_IFCHR,
        0,
    ];
    let request = Request {
        other: if rng.bool() { other } else { rng.u64(..6) },
        flags: rng.u32(..64) | (rng.u32(..) & rng.u32(..) & rng.u32(..)),
        mode: pick(rng, &kinds) | pick(rng, &[0, 1, 2, 0o700, 0o7777]),
        offset: if rng.bool() { moved } else { number(rng) },
        // These two would take as much of the test machine's storage as they were told to.
        size: if matches!(op, op::FALLOCATE | op::COPY) {
            rng.u64(..5000)
        } else {
            number(rng)
        },
        ..request(op, node)
    };
    let mut parts = [(); 2].map(|()| name(pick(rng, &NAMES))).concat();
    parts.resize(parts.len() + pick(rng, &[0, 32]), 0);
    if rng.u8(..8) == 0 {
        fuzz::mutate(rng, &mut parts);
        parts.truncate(100);
    }
    (request, parts)
}

fn storm(rng: &mut Input, dir: &Path, proc_self_fd: File) {
    let client = Client::unmounted(dir, proc_self_fd);
    let (mut guest, mut nodes) = (Guest::mounted(client), vec![ROOT]);
    for _ in 0..300 {
        let (request, parts) = some_request(rng, &nodes[nodes.len().saturating_sub(12)..]);
        let (mut bytes, is_damaged) = (encode(request, &parts), rng.u8(..100) == 0);
        if is_damaged {
            bytes[..4].copy_from_slice(&(number(rng) as u32).to_le_bytes());
        }
        if request.op == op::LOCK {
            let lock = [
                rng.u64(..6),
                rng.u64(..4),
                request.offset,
                request.size,
                rng.u64(..2),
                1,
            ];
            guest.client.driver.poke(PAGE + page::LOCK, lock);
            assert!(guest.port().read().is_none_or(|error| error < 4096));
        }
        if rng.bool() {
            // The queue is empty, so nothing here can be a fault.
            let len = guest.read_port(&bytes).unwrap();
            assert!(len.is_none_or(|len| u64::from(len) <= request.size));
            let node = guest.client.driver.peek::<wire::Reply>(BUFFER).attr.node;
            nodes.extend(len.map(|_| node).filter(|&node| node != 0));
        }
        if rng.bool() && op::QUEUED.contains(&request.op) {
            guest.queue_raw(&bytes);
            bytes = encode(super::request(op::NOTHING, 0), &[]);
        }
        match guest
            .client
            .exchange(&bytes, &[size_of::<wire::Reply>() + rng.usize(..1000)])
        {
            Ok(reply) => {
                assert_ne!(&reply[size_of::<wire::Reply>()..], b"secret");
                nodes
                    .extend(Some(parse::<wire::Reply>(&reply).attr.node).filter(|&node| node != 0));
            }
            Err(reason) => {
                assert!(is_damaged, "{reason}");
                guest.mount();
            }
        }
    }
    restore_damaged(rng, &guest.client);
}

#[test]
fn fuzz_xlibos_requests() {
    fuzz::run(40, |rng| assert_confined(rng, storm));
}
