use super::*;

/// Of TCP, with timestamps.
const TCP_LEN: usize = 32;

#[derive(Clone, Copy)]
struct Flow {
    is_ipv6: bool,
    sequence: u32,
}

fn sum(bytes: &[u8]) -> u16 {
    let words = bytes
        .chunks(2)
        .map(|w| u32::from(w[0]) << 8 | u32::from(w[1]));
    (words.sum::<u32>() % 0xffff) as u16
}

impl Flow {
    fn tcp(self) -> usize {
        HEADER_LEN + 14 + if self.is_ipv6 { 40 } else { 20 }
    }

    /// The packet with these bytes of its stream, to be split at `size` unless that is 0.
    fn packet(self, range: std::ops::Range<usize>, size: u16) -> Vec<u8> {
        let len = (TCP_LEN + range.len()) as u16;
        let (kind, gso, addresses, ip) = if self.is_ipv6 {
            let (front, addresses) = ([0x60, 1, 2, 3], [[0xfd; 16], [0xfe; 16]].concat());
            let ip = [&front[..], &len.to_be_bytes(), &[6, 64], &addresses].concat();
            (0x86dd_u16, 4, addresses, ip)
        } else {
            let (total, addresses) = ((20 + len).to_be_bytes(), vec![10, 0, 0, 2, 10, 0, 0, 1]);
            let middle = [0, 7, 0x40, 0, 64, 6, 0, 0];
            let mut ip = [&[0x45, 0][..], &total, &middle, &addresses].concat();
            let checksum = !sum(&ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
            (0x0800, 1, addresses, ip)
        };
        let start = (self.tcp() - HEADER_LEN) as u16;
        let (gso, headers) = if size > 0 {
            (gso, start + TCP_LEN as u16)
        } else {
            (0, 0)
        };
        let pseudo = sum(&[&addresses[..], &[0, 6], &len.to_be_bytes()].concat());
        let parts: [&[u8]; 11] = [
            &[1, gso],
            &[headers, size, start, 16, 0].map(u16::to_le_bytes).concat(),
            &[2; 12],
            &kind.to_be_bytes(),
            &ip,
            &[0, 80, 200, 1],
            &self.sequence.wrapping_add(range.start as u32).to_be_bytes(),
            &[9, 9, 9, 9, 0x80, 0x18, 1, 0],
            &pseudo.to_be_bytes(),
            &[0, 0, 1, 1, 8, 10, 5, 5, 5, 5, 6, 6, 6, 6],
            &Vec::from_iter(range.map(|at| (at % 251) as u8)),
        ];
        parts.concat()
    }
}

fn together(driver: &mut Driver, wire: &UnixDatagram, packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    for packet in packets {
        driver.offer(TX, &[packet], &[]);
    }
    driver.settle().unwrap();
    packets.iter().for_each(|_| _ = driver.take(TX).unwrap());
    let mut room = vec![0; 2 * MAX_PACKET];
    std::iter::from_fn(|| wire.recv(&mut room).ok().map(|len| room[..len].into())).collect()
}

fn flows() -> [Flow; 2] {
    let sequence = u32::MAX - 20;
    [false, true].map(|is_ipv6| Flow { is_ipv6, sequence })
}

#[test]
fn segments_become_the_one_that_the_guest_could_have_sent() {
    let mut driver = slot();
    let wire = plug(&driver);
    driver.start(0);
    for flow in flows() {
        let (a, b) = (flow.packet(0..238, 0), flow.packet(238..239, 0));
        for (last, size) in [(239..250, 238), (239..1600, 1361)] {
            let packets = [a.clone(), b.clone(), flow.packet(last.clone(), 0)];
            let joined = flow.packet(0..last.end, size);
            assert_eq!(together(&mut driver, &wire, &packets), [joined]);
        }
        let large = [a.clone(), flow.packet(238..60_000, 1448)];
        let joined = flow.packet(0..60_000, 1448);
        assert!(together(&mut driver, &wire, &large) == [joined]);

        let with_room = |range| {
            let mut packet = flow.packet(range, 0);
            packet[4..6].copy_from_slice(&1448u16.to_le_bytes());
            packet
        };
        for (end, joined) in [
            (1448, with_room(0..1448)),
            (1449, flow.packet(0..1449, 1448)),
        ] {
            let packets = [with_room(0..238), with_room(238..end)];
            assert_eq!(together(&mut driver, &wire, &packets), [joined]);
        }

        let too_large = [a.clone(), flow.packet(238..65_600, 1448)];
        let without_data = [a, flow.packet(238..238, 0)];
        for packets in [too_large, without_data] {
            assert!(together(&mut driver, &wire, &packets) == packets);
        }
    }
}

#[test]
fn any_other_difference_in_the_headers_keeps_them_apart() {
    let mut driver = slot();
    let wire = plug(&driver);
    driver.start(0);
    for flow in flows() {
        let (ip, tcp) = (HEADER_LEN + 14, flow.tcp());
        // Sizes for the host, checksums, and IPv4's identifier.
        let mut free = vec![2, 3, 4, 5, 10, 11, tcp + 16, tcp + 17];
        free.extend(
            [4, 5, 10, 11]
                .map(|at| ip + at)
                .iter()
                .filter(|_| !flow.is_ipv6),
        );
        for (at, bit) in (0..tcp + TCP_LEN).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut packets = vec![flow.packet(0..30, 0), flow.packet(30..50, 0)];
            packets[1][at] ^= 1 << bit;
            let sent = together(&mut driver, &wire, &packets);
            packets.retain(|packet| checksum::spares_the_sender(packet));
            if free.contains(&at) || (at, bit) == (tcp + 13, 3) {
                assert_eq!(sent.len(), 1, "{at} {bit}");
            } else {
                assert_eq!(sent, packets, "{at} {bit}");
            }
        }
    }
}

/// Whatever is joined keeps the sender that was checked, and every byte of data.
#[test]
fn fuzz_net_segments() {
    fuzz::run(40, |rng| {
        let mut driver = slot();
        let wire = plug(&driver);
        driver.start(0);
        for _ in 0..30 {
            let (flow, cut) = (fuzz::pick(rng, &flows()), rng.usize(..600));
            let mut packets = vec![flow.packet(0..cut, 0), flow.packet(cut..700, 0)];
            for _ in 0..rng.usize(..3) {
                let (at, byte) = (rng.usize(..flow.tcp() + TCP_LEN), rng.u8(..));
                packets.iter_mut().for_each(|packet| packet[at] = byte);
            }
            if rng.bool() {
                fuzz::mutate(rng, &mut packets[1]);
            }
            let sent = together(&mut driver, &wire, &packets);
            packets.retain(|packet| checksum::spares_the_sender(packet));
            if sent != packets {
                let ([joined], [first, second]) = (&sent[..], &packets[..]) else {
                    panic!("{} packets became {}", packets.len(), sent.len());
                };
                let addresses = flow.tcp() - if flow.is_ipv6 { 32 } else { 8 }..flow.tcp();
                let data = flow.tcp() + 4 * usize::from(joined[flow.tcp() + 12] >> 4);
                assert!(checksum::spares_the_sender(joined));
                assert_eq!(joined[addresses.clone()], second[addresses]);
                assert_eq!(joined[data..], [&first[data..], &second[data..]].concat());
            }
        }
    });
}
